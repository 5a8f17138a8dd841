// What the Live view makes of the websocket: single devices, or only the crowd.

import { hint } from "../../lib/blocks.js";
import { toggle } from "../../lib/controls.js";
import { fill, h } from "../../lib/dom.js";
import { nearest } from "../../lib/geometry.js";
import { drawDots, drawPicked, FADE_S } from "../../map/dots.js";
import { heatPainter } from "../../map/raster.js";
import { DeviceList } from "./device_list.js";
import { Devices, glide } from "./devices.js";
import { Picked } from "./picked.js";

const REFRESH_MS = 1000;

export function deviceMode(context, map) {
  const devices = new Devices();
  const shown = { Dots: true, Trails: true, Heat: false };
  let drawnAt = 0;

  let drawHeat;
  const redrawHeat = map.addLayer((pen) => drawHeat?.(pen, map));
  const redrawDots = map.addLayer((pen) => {
    const [dots, now] = [devices.on(map.floor.id), performance.now() / 1000];
    if (glide(dots, Math.min(now - drawnAt, 0.1))) redrawDots();
    drawnAt = now;
    if (shown.Dots) drawDots(pen, map.view, dots, devices.now, shown.Trails);
    picked.drawLinks(pen);
    if (picked.dot?.floor === map.floor.id) drawPicked(pen, map.view, picked.dot);
  });
  const picked = new Picked(context, map, devices, redrawDots);
  const list = new DeviceList(devices, picked);

  function refresh() {
    if (shown.Heat || drawHeat) {
      const recent = devices.on(map.floor.id).filter((dot) => devices.now - dot.time < FADE_S);
      drawHeat = shown.Heat ? heatPainter(map.bounds, recent) : null;
      redrawHeat();
    }
    redrawDots();
    list.render();
  }

  function take(message) {
    devices.apply(message);
    if (message.type === "snapshot") refresh();
    else redrawDots();
  }

  const layerToggle = (name) =>
    toggle(name, shown[name], (isOn) => {
      shown[name] = isOn;
      refresh();
    });
  fill(map.options, Object.keys(shown).map(layerToggle));
  map.tool = {
    tap: (point) =>
      picked.pick(nearest(devices.on(map.floor.id), point, map.reach, ({ x, y }) => [x, y])?.visit),
  };
  const timer = setInterval(refresh, REFRESH_MS);
  context.signal.addEventListener("abort", () => clearInterval(timer));
  return { format: "compact", take, refresh, picked: picked.element, details: list.element };
}

export function crowdMode({ site }, map) {
  let heat = [];
  let drawHeat;
  const redrawHeat = map.addLayer((pen) => drawHeat?.(pen, map));

  function refresh() {
    const squares = heat.filter(({ floor }) => floor === map.floor.id);
    drawHeat = heatPainter(
      map.bounds,
      squares.map(({ x, y, devices, size_m }) => ({ x, y, weight: devices, size: size_m })),
    );
    redrawHeat();
  }

  function take(message) {
    heat = message.heat;
    refresh();
  }

  const about =
    site.plan.privacy.profile === "count-only"
      ? "This site only counts. It shows no device, to anyone."
      : "You see totals and heat, never single devices. Counts are rounded to fives, and smaller groups are left out.";
  return { format: "totals", take, refresh, details: h("section", hint(about)) };
}
