// The Analytics view. Each part turns one route's answer, and the last period's, into cards.

import { ApiError } from "../../lib/api.js";
import { empty, hint, tabs } from "../../lib/blocks.js";
import { downloadLink, field, select } from "../../lib/controls.js";
import { fill, h } from "../../lib/dom.js";
import { floorName, sentence, zoneName } from "../../lib/format.js";
import { newestTime, periodPicker } from "../period.js";
import { dwell } from "./dwell.js";
import { flows } from "./flows.js";
import { heatmap } from "./heatmap.js";
import { occupancy, visits } from "./series.js";
import { week } from "./week.js";

const [HOUR_S, DAY_S, STEP_S] = [3600, 86_400, 300];
const PRESETS = [
  [3 * HOUR_S, "Last 3 hours"],
  [DAY_S, "Last 24 hours"],
  [7 * DAY_S, "Last 7 days"],
  [28 * DAY_S, "Last 4 weeks"],
  [364 * DAY_S, "Last 52 weeks"],
];
const PARTS = {
  occupancy: { label: "Occupancy", build: occupancy },
  visits: { label: "Visits", build: visits },
  week: { label: "Week", build: week, period: { preset: 28 * DAY_S } },
  dwell: { label: "Dwell", build: dwell, isDaily: true },
  flows: { label: "Flows", build: flows, isDaily: true },
  heatmap: { label: "Heat map", build: heatmap, isWholeSite: true, isDaily: true },
};
const ROUNDED = " Viewers' figures come from counts rounded to fives, and leave out smaller ones.";
const WHOLE_DAYS = " These cover whole days.";
// Kept from one part to the next.
const usualPeriod = { preset: DAY_S };
let chosenPlace = "";

function placePicker(plan, onChange) {
  const { floors, zones } = plan;
  const key = (query) => `${new URLSearchParams(query)}`;
  const places = [
    ["", "Whole site"],
    ...(floors.length > 1 ? floors : []).map(({ id }) => [key({ floor: id }), floorName(plan, id)]),
    ...zones
      .filter((zone) => !zone.private)
      .map((zone) => [key({ zone: zone.id }), zoneName(zone)]),
  ];
  if (!places.some(([value]) => value === chosenPlace)) chosenPlace = "";
  const onchange = ({ target }) => {
    chosenPlace = target.value;
    onChange();
  };
  return field("Place", select(places, { value: chosenPlace, onchange }));
}

export async function show(context) {
  const { site, api, clock } = context;
  const [links, part] = tabs(context, PARTS);
  const newest = await newestTime(api);
  if (newest === null) {
    const action = h("a.button.primary", { href: context.link("health") }, "Check the sniffers");
    return h(
      "div.page",
      h("h1", "Analytics"),
      h(
        "div.card",
        empty("No data yet", "Figures appear a few minutes after the sniffers start.", action),
      ),
    );
  }
  const route = `/analytics/${Object.keys(PARTS).find((name) => PARTS[name] === part)}`;
  const period = part.period ?? usualPeriod;
  const [results, download] = [h("div.stack"), downloadLink("CSV", "")];
  let superseded = new AbortController();

  async function load() {
    superseded.abort();
    superseded = new AbortController();
    const signal = AbortSignal.any([superseded.signal, context.signal]);
    const { from, to } = period;
    const query = {
      from,
      to,
      ...Object.fromEntries(new URLSearchParams(part.isWholeSite ? "" : chosenPlace)),
    };
    download.href = api.url(route, { ...query, format: "csv" });
    results.style.opacity = 0.5;
    const cards = await part
      .build({
        ...context,
        signal,
        query,
        read: (more) => api.get(route, { ...query, ...more }),
        readEarlier: (more) => api.get(route, { ...query, from: 2 * from - to, to: from, ...more }),
      })
      .catch((error) => {
        if (!(error instanceof ApiError)) throw error;
        return h("p.note.bad", { role: "alert" }, sentence(error.message));
      });
    if (signal.aborted) return;
    results.style.opacity = 1;
    const rounding = !context.may("operator") && [ROUNDED, part.isDaily && WHOLE_DAYS];
    fill(results, cards, hint(`Times are in ${site.plan.timezone}.`, rounding));
  }

  const filters = periodPicker(clock, Math.ceil(newest / STEP_S) * STEP_S, PRESETS, period, load);
  if (!part.isWholeSite) filters.append(placePicker(site.plan, load));
  load();
  return h(
    "div.page",
    h("div.row.spread", h("h1", "Analytics"), download),
    h("div.row.spread.fields", links, filters),
    results,
  );
}
