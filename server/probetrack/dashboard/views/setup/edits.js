// Changes to a plan that touch more than one thing. Each takes the copy that it may change.

import { boxAround, contains, corners, labelPlace, toCentimetres } from "../../lib/geometry.js";
import { floorIn, listOf, setPoints, shapesOn } from "./shapes.js";

const STOREY_M = 4;

function freeNumber(stem, items, first = 1) {
  let n = first;
  while (items.some(({ id }) => id === `${stem}${n}`)) n++;
  return n;
}

export function addSniffer(plan, floor, point) {
  const [x, y] = toCentimetres(point);
  plan.sniffers.push({ id: `s${freeNumber("s", plan.sniffers)}`, floor: floor.id, x, y });
}

export function addShape(plan, floor, kind, polygon, saved) {
  const list = listOf(plan, floor, kind);
  if (kind === "zone") {
    const n = freeNumber("zone-", [...list, ...saved.zones], list.length + 1);
    list.push({ id: `zone-${n}`, name: `Zone ${n}`, floor: floor.id, polygon, private: false });
  } else if (kind === "stairs") {
    list.push({ floors: plan.floors.map(({ id }) => id), polygon });
  } else if (kind === "outline") {
    const covers = (a, b) => contains(a, labelPlace(b).point);
    const apart = list.filter((old) => !covers(old, polygon) && !covers(polygon, old));
    list.splice(0, Infinity, ...apart, polygon);
  } else {
    list.push(polygon);
  }
}

export function addFloor(plan, like, saved) {
  const id = `${freeNumber("", [...plan.floors, ...saved.floors], plan.floors.length)}`;
  const elevation_m = Math.max(...plan.floors.map((floor) => floor.elevation_m)) + STOREY_M;
  plan.floors.push({
    id,
    elevation_m,
    outline: structuredClone(like.outline),
    obstacles: [],
    walls: [],
  });
}

export function removeFloor(plan, floor) {
  plan.sniffers = plan.sniffers.filter(
    (sniffer) => (sniffer.floor ?? plan.floors[0].id) !== floor.id,
  );
  plan.zones = plan.zones.filter((zone) => zone.floor !== floor.id);
  for (const stairs of plan.stairs) stairs.floors = stairs.floors.filter((id) => id !== floor.id);
  plan.stairs = plan.stairs.filter((stairs) => stairs.floors.length > 1);
  plan.floors = plan.floors.filter(({ id }) => id !== floor.id);
}

/** Lay an image over the floor. If nothing is drawn yet, the outline takes the image's shape. */
export function placeImage(plan, floor, name, { width, height }) {
  const [x0, y0, x1] = floor.plan_bounds ?? boxAround(floor.outline.flat());
  const box = toCentimetres([x0, y0, x1, y0 + ((x1 - x0) * height) / width]);
  const isBlank = shapesOn(plan, floor).flatMap(({ points }) => points).length === 4;
  Object.assign(floorIn(plan, floor), { plan_image: name, plan_bounds: box });
  if (isBlank && !floor.plan_image) floorIn(plan, floor).outline = [corners(box)];
}

/** Scale the image with all that is drawn on it. Stairs belong to other floors too, and stay. */
export function scaleFloor(plan, floor, factor) {
  const origin = floor.plan_bounds ?? boxAround(floor.outline.flat());
  const scaled = (values) =>
    values.map((value, i) => origin[i % 2] + (value - origin[i % 2]) * factor);
  for (const { kind, item, points } of shapesOn(plan, floor)) {
    if (kind !== "stairs") setPoints(item, points.map(scaled));
  }
  if (floor.plan_bounds)
    floorIn(plan, floor).plan_bounds = toCentimetres(scaled(floor.plan_bounds));
}
