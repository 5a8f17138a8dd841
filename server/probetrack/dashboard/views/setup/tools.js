// The tools that add to a plan. Each has the `advice` to show while it is in use.

import { input } from "../../lib/controls.js";
import { ask } from "../../lib/dialogs.js";
import { boxAround, corners, distance, toCentimetres } from "../../lib/geometry.js";
import { addShape, addSniffer, scaleFloor } from "./edits.js";
import { floorIn, KINDS } from "./shapes.js";
import { snap } from "./snapping.js";

const CLOSING =
  "Tap each corner, then the first again. For a rectangle, tap two corners and finish.";
const ADVICE = {
  outline: `The outer walls. It replaces an outline that it covers. ${CLOSING}`,
  wall: "Tap along the wall, then finish. Leave gaps for doors.",
  obstacle: `A place that nobody walks through. ${CLOSING}`,
  zone: `An area to count people in. ${CLOSING}`,
  stairs: `Where people change floor. ${CLOSING}`,
};

const followCursor = (editor, aim) => (point, event) => {
  editor.map.tool.cursor = aim(point, event);
  editor.redrawHandles();
};

export function drawTool(editor, kind) {
  const { map } = editor;
  const { isClosed } = KINDS[kind];
  const points = [];
  const aim = (point, event) =>
    event.altKey
      ? toCentimetres(point)
      : snap(point, editor.shapes, points.toReversed(), map.reach);

  function finish() {
    const [x0, y0, x1, y1] = boxAround(points);
    if (points.length < 2 || (isClosed && (x0 === x1 || y0 === y1))) return;
    const shape = isClosed && points.length === 2 ? corners([x0, y0, x1, y1]) : points;
    const saved = editor.draft.saved.plan;
    editor.draft.change((plan) => addShape(plan, editor.floor, kind, shape, saved));
    editor.selectNewest(kind);
  }

  function tap(point, event) {
    const isAt = (corner) => corner && distance(corner, point) < map.reach;
    if (points.length > 2 && isAt(points[0])) {
      if (!isClosed) points.push([...points[0]]);
      return finish();
    }
    if (isAt(points.at(-1))) return finish();
    points.push(aim(point, event));
    editor.redrawHandles();
  }

  function key(event) {
    if (event.key === "Enter") finish();
    else if (event.key === "Backspace") points.pop();
    else return false;
    editor.redrawHandles();
    return true;
  }

  return {
    name: kind,
    advice: ADVICE[kind],
    points,
    tap,
    key,
    finish,
    hover: followCursor(editor, aim),
  };
}

export const snifferTool = (editor) => ({
  name: "sniffer",
  advice: "Tap where each sniffer hangs. Spread them out, towards the edges and corners.",
  tap: (point) => editor.draft.change((plan) => addSniffer(plan, editor.floor, point)),
  finish: () => editor.select(null),
});

export function scaleTool(editor) {
  const points = [];

  async function tap(point) {
    if (points.length && distance(points[0], point) < editor.map.reach) return;
    points.push(point);
    editor.redrawHandles();
    if (points.length < 2) return;
    const length = input(
      "Real distance (m)",
      { name: "metres", type: "number", min: 0.1, max: 5000, step: "any", required: true },
      "The image is scaled together with what is drawn on this floor.",
    );
    const answer = await ask("How far apart are these two points?", length, "Set scale");
    if (answer) {
      editor.draft.change((plan) =>
        scaleFloor(plan, editor.floor, answer.metres / distance(...points)),
      );
      editor.map.fit();
    }
    editor.select(null);
  }

  const advice = "Tap two points whose distance you know. The further apart, the better.";
  return { name: "scale", advice, points, tap, hover: followCursor(editor, (point) => point) };
}

export function moveImageTool(editor) {
  function grab(start) {
    const box = editor.floor.plan_bounds;
    const moveTo = (to) => (plan) => {
      floorIn(plan, editor.floor).plan_bounds = toCentimetres(
        box.map((v, i) => v + to[i % 2] - start[i % 2]),
      );
    };
    return box && ((to) => editor.draft.change(moveTo(to), start));
  }

  const advice = "Drag the image until it lines up with the outline. All floors share one origin.";
  return { name: "image", advice, grab, finish: () => editor.select(null) };
}
