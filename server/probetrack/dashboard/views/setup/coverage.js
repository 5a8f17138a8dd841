// The Coverage view: the error to expect as sniffers are moved. It edits the same draft as Set up.

import { ApiError, server } from "../../lib/api.js";
import { hint } from "../../lib/blocks.js";
import { button } from "../../lib/controls.js";
import { fill, h } from "../../lib/dom.js";
import { count, floorName, metres, sentence } from "../../lib/format.js";
import { boxAround } from "../../lib/geometry.js";
import { colour } from "../../lib/theme.js";
import { disc, paint, sniffersOn, write } from "../../map/plan.js";
import { ERROR, Raster, rampLegend } from "../../map/raster.js";
import { Editor } from "./editor.js";
import { addSniffer } from "./edits.js";
import { inspector } from "./inspector.js";
import { saveBar } from "./savebar.js";

const [GOOD_M, POOR_M] = [2, 8];

function errorPainter({ x, y, error_m, step_m }) {
  const box = boxAround(x.map((_, i) => [x[i], y[i]])).map(
    (edge, i) => edge + (i < 2 ? -1.5 : 1.5) * step_m,
  );
  const raster = new Raster(box, step_m, Number.NaN);
  // Neighbours first, so that the colour runs right up to the outline.
  for (const reach of [[-1, 0, 1], [0]]) {
    error_m.forEach((error, i) => {
      for (const across of reach) {
        for (const up of reach)
          raster.values[raster.at(x[i] + across * step_m, y[i] + up * step_m)] = error;
      }
    });
  }
  return raster.painter(ERROR, GOOD_M, POOR_M);
}

function drawEstimate(pen, map, { painter, suggestion }) {
  painter(pen, map);
  const [left, top] = map.view.toScreen([suggestion.x, suggestion.y]);
  paint(pen, disc([left, top], 11), {
    fill: colour("floor", 0.8),
    stroke: colour("sniffer"),
    width: 2,
    dash: [4, 3],
  });
  write(pen, "+", [left, top + 1], { size: 17, weight: 700, tone: "sniffer" });
}

function summary(editor, { mean_error_m, error_m, suggestion }) {
  const { plan, floor, draft } = editor;
  const poorestM = error_m.toSorted((a, b) => a - b)[Math.floor(0.9 * error_m.length)];
  const add = () =>
    draft.plan === plan &&
    draft.change((copy) => addSniffer(copy, floor, [suggestion.x, suggestion.y]));
  return [
    hint(`${floorName(plan, floor.id)}, ${count(sniffersOn(plan, floor).length, "sniffer")}`),
    h("p.figure", metres(mean_error_m), h("small", " expected error")),
    h("p", `On nine tenths of the floor it is under ${metres(poorestM)}.`),
    h("p", `One more sniffer, at the +, brings the mean to ${metres(suggestion.mean_error_m)}.`),
    button("Add a sniffer there", add),
  ];
}

export function show(context) {
  let estimate;
  const underlay = (pen) =>
    estimate?.floor === editor.floor.id && drawEstimate(pen, editor.map, estimate);
  const editor = new Editor(context, { underlay, kinds: ["sniffer"] });
  const figures = h("section", { ariaLive: "polite" }, hint("Working it out…"));
  let [asked, isWaiting] = [{}, false];

  // One request at a time: when it returns, the next is for wherever the drag has got to.
  async function refresh() {
    if (isWaiting || (asked.plan === editor.plan && asked.floor === editor.floor.id)) return;
    [asked, isWaiting] = [{ plan: editor.plan, floor: editor.floor.id }, true];
    try {
      const answer = await server.post("/coverage", asked);
      estimate = { ...answer, floor: asked.floor, painter: errorPainter(answer) };
      fill(figures, summary(editor, estimate));
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      estimate = null;
      fill(figures, h("p.note.bad", sentence(error.message)));
    }
    isWaiting = false;
    editor.redrawUnderlay();
    refresh();
  }

  editor.watch(refresh);
  fill(
    editor.map.legend,
    rampLegend("Expected error", ERROR, metres(GOOD_M), `${metres(POOR_M)} or more`),
  );
  const about = h(
    "section",
    hint("Drag a sniffer to see the effect. Nothing changes until you save."),
    hint(
      "This is a planning estimate: the mean error from a single burst, with usual signal values and this floor's sniffers. A device that is heard often is placed better.",
    ),
  );
  const panel = h(
    "aside.panel",
    saveBar(editor, "Coverage"),
    figures,
    editor.section(inspector),
    about,
  );
  return h("div.workspace", editor.map.element, panel);
}
