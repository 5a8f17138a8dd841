// Occupancy and visits over time, each against the period before.

import { card, hint, tile } from "../../lib/blocks.js";
import { chart } from "../../lib/chart.js";
import { h } from "../../lib/dom.js";
import { number, people, percent } from "../../lib/format.js";
import { colour } from "../../lib/theme.js";
import { comparedTile, isComparable, NO_COUNTS, nothingToShow } from "./common.js";

const LAYOUT = {
  hovermode: "x unified",
  xaxis: { type: "date" },
  yaxis: { rangemode: "tozero", hoverformat: ",.0f" },
};
const INTERVALS = {
  "5m": "five minutes",
  "15m": "quarter of an hour",
  "1h": "hour",
  "1d": "day",
  "1w": "week",
};
const column = (rows, key) => rows.map((row) => row[key]);
const known = (rows, key) => column(rows, key).filter((value) => value !== null);
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
const highest = (values) => (values.length ? Math.max(...values) : null);

async function readBoth({ read, readEarlier, query, clock }) {
  const now = await read();
  const earlier = await readEarlier({ interval: now.interval });
  const times = (rows, shiftS = 0) => rows.map(({ time }) => clock.local(time + shiftS));
  const earlierTrace = (key) => ({
    name: "Period before",
    x: times(earlier.items, query.to - query.from),
    y: column(earlier.items, key),
    mode: "lines",
    line: { color: colour("muted", 0.8), width: 1.5, dash: "dot" },
    visible: known(earlier.items, key).length > 0,
  });
  const [uptime, earlierUptime] = [now, earlier].map(({ items }) => mean(known(items, "coverage")));
  const compared = isComparable(uptime, earlierUptime) ? earlier : { items: [], total: {} };
  return { now, earlier: compared, uptime, times, earlierTrace };
}

/** The band as closed shapes, one for each stretch with data, so that an outage stays a gap. */
function band(rows, times) {
  const stretches = [[]];
  for (const row of rows) {
    if (row.low === null) stretches.push([]);
    else stretches.at(-1).push(row);
  }
  const around = (top, bottom) =>
    stretches
      .filter(({ length }) => length)
      .flatMap((run) => [...top(run), ...bottom(run).reverse(), null]);
  return {
    name: "90% band",
    x: around(times, times),
    y: around(
      (run) => column(run, "high"),
      (run) => column(run, "low"),
    ),
    mode: "none",
    fill: "toself",
    fillcolor: colour("accent", 0.16),
    hoverinfo: "skip",
  };
}

export async function occupancy(context) {
  const { now, earlier, uptime, times, earlierTrace } = await readBoth(context);
  if (!known(now.items, "people").length) return nothingToShow(NO_COUNTS);
  // The mean of the intervals would leave out a viewer's quiet ones, which are withheld.
  const [whole, earlierWhole] = await Promise.all([
    context.read({ interval: "all" }),
    earlier.items.length ? context.readEarlier({ interval: "all" }) : earlier,
  ]).then((answers) => answers.map(({ items }) => items[0]));
  const average = whole.withheld
    ? tile("Average people", people(whole))
    : comparedTile("Average people", whole.people, earlierWhole?.people, (value) =>
        number(value, value < 10 ? 1 : 0),
      );
  const [peak, earlierPeak] = [now, earlier].map(({ items }) => highest(known(items, "peak")));
  const line = () => ({
    name: "People",
    x: times(now.items),
    y: column(now.items, "people"),
    customdata: now.items.map(({ low, high }) => `${number(low)} to ${number(high)}`),
    hovertemplate: "%{y} (%{customdata})",
    mode: known(now.items, "people").length < 30 ? "lines+markers" : "lines",
    line: { color: colour("accent"), width: 2 },
  });
  return [
    h(
      "div.tiles",
      average,
      comparedTile("Busiest five minutes", peak, earlierPeak, number),
      tile("Sniffer uptime", percent(uptime), "of this period"),
    ),
    card(
      "People present",
      chart(context.signal, "People present over time", () => [
        [band(now.items, times), earlierTrace("people"), line()],
        LAYOUT,
      ]),
      hint(
        now.basis.fitted
          ? "Fitted to your head counts."
          : "Estimated from usual phone behaviour; head counts narrow the band.",
        context.may("operator")
          ? " A gap is a time with no data."
          : " A gap is a time with under five people, or no data.",
      ),
    ),
  ];
}

export async function visits(context) {
  const { now, earlier, times, earlierTrace } = await readBoth(context);
  if (now.total.visits == null && !known(now.items, "visits").length)
    return nothingToShow(NO_COUNTS);
  const compare = (label, key, format) =>
    now.total[key] != null && comparedTile(label, now.total[key], earlier.total[key], format);
  const bars = () => ({
    name: "Visits",
    type: "bar",
    x: times(now.items),
    y: column(now.items, "visits"),
    customdata: now.items.map(({ low, high }) => `${number(low)} to ${number(high)}`),
    hovertemplate: "%{y} (%{customdata})",
    marker: { color: colour("accent", 0.85) },
  });
  return [
    h(
      "div.tiles",
      compare("Visits", "visits", number),
      compare("Passers-by", "passers_by", number),
      compare("Share who came in", "capture_rate", percent),
    ),
    card(
      `People arriving in each ${INTERVALS[now.interval]}`,
      chart(context.signal, "Visits over time", () => [[bars(), earlierTrace("visits")], LAYOUT]),
    ),
  ];
}
