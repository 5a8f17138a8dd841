import { card, hint, table } from "../../lib/blocks.js";
import { chart } from "../../lib/chart.js";
import { h } from "../../lib/dom.js";
import { duration, nameOfZone, number } from "../../lib/format.js";
import { colour } from "../../lib/theme.js";
import {
  comparedTile,
  followedShare,
  isComparable,
  nothingToShow,
  TOO_FEW_VISITS,
} from "./common.js";

function zoneTable(plan, zones) {
  const rows = zones
    .toSorted((a, b) => b.median_s - a.median_s)
    .map((row) => [
      nameOfZone(plan, row.zone),
      row.withheld ? "too few" : number(row.visits),
      duration(row.median_s),
      duration(row.p90_s),
    ]);
  return card("By zone", table(["Zone", "Visits", "Median stay", "Nine in ten under"], rows));
}

export async function dwell({ read, readEarlier, query, site, signal }) {
  const [now, earlier, zones] = await Promise.all([
    read(),
    readEarlier(),
    query.zone ? { items: [] } : read({ by: "zone" }),
  ]);
  const [here] = now.items;
  // A viewer's periods are widened to whole days, so the one before may be much the same.
  const isApart = earlier.to - now.from < (now.to - now.from) / 2;
  const before =
    earlier.items.find(({ coverage }) => isApart && isComparable(here.coverage, coverage)) ?? {};
  if (here.median_s == null) return nothingToShow(TOO_FEW_VISITS);
  const compare = (label, key, format) => comparedTile(label, here[key], before[key], format);
  const bars = () => ({
    type: "bar",
    x: now.histogram.map(({ from_s, to_s }) =>
      to_s == null ? `over ${duration(from_s)}` : `${duration(from_s)} to ${duration(to_s)}`,
    ),
    y: now.histogram.map(({ visits }) => visits),
    marker: { color: colour("accent", 0.85) },
    hovertemplate: "%{x}: %{y:,.0f} visits<extra></extra>",
  });
  return [
    h(
      "div.tiles",
      compare("Median stay", "median_s", duration),
      compare("Mean stay", "mean_s", duration),
      compare("Visits followed", "visits", number),
    ),
    card(
      "How long people stay",
      chart(signal, "Visits by length of stay", () => [[bars()], { xaxis: { type: "category" } }]),
      hint(followedShare(here.share)),
    ),
    zones.items.length > 0 && zoneTable(site.plan, zones.items),
  ];
}
