// A floor plan with pan, zoom and a floor picker. Views draw on it through layers.

import { button, iconButton } from "../lib/controls.js";
import { fill, h } from "../lib/dom.js";
import { floorName } from "../lib/format.js";
import { boxAround, corners } from "../lib/geometry.js";
import { listenToGestures } from "./gestures.js";
import { PlanImages } from "./images.js";
import { drawPlan } from "./plan.js";
import { Viewport } from "./viewport.js";

const REACH_PX = 13;
const KEYS_HELP = "Floor plan. Arrow keys pan, plus and minus zoom, space taps the centre.";
// By site, so that a change of view keeps the floor.
const lastFloors = new Map();

export class FloorMap {
  view = new Viewport();
  tool = {};
  onFloorChange = () => {};
  #layers = [];
  #stale = new Set();
  #followsSize = true;

  constructor({ site, api, signal }, plan = site.plan) {
    this.siteId = site.id;
    this.signal = signal;
    this.surface = h("div.surface", { tabIndex: 0, role: "application", ariaLabel: KEYS_HELP });
    this.floorPicker = h("div.segments", { role: "group", ariaLabel: "Floor" });
    this.options = h("div.segments");
    this.legend = h("div.legend");
    this.ruler = h("div.ruler");
    const zoomButtons = h(
      "div.segments.zoom",
      iconButton("minus", "Zoom out", () => this.#zoom(1 / 1.5)),
      iconButton("plus", "Zoom in", () => this.#zoom(1.5)),
      iconButton("fit", "Show the whole floor", () => this.fit()),
    );
    this.element = h(
      "div.map",
      this.surface,
      h("div.bar.top", h("div", this.floorPicker), this.options),
      h("div.bar.bottom", this.ruler, this.legend, zoomButtons),
    );
    this.images = new PlanImages(api, () => this.redraw());
    this.addLayer((pen) => drawPlan(pen, this));
    this.setPlan(plan);
    listenToGestures(this);
    const observer = new ResizeObserver(() => this.#resize());
    observer.observe(this.surface);
    signal.addEventListener("abort", () => observer.disconnect());
    addEventListener("themechange", () => this.redraw(), { signal });
  }

  get floor() {
    const { floors } = this.plan;
    return floors.find(({ id }) => id === lastFloors.get(this.siteId)) ?? floors[0];
  }

  /** The box around the floor's outline and image. */
  get bounds() {
    const { outline, plan_bounds } = this.floor;
    return boxAround([...outline.flat(), ...(plan_bounds ? corners(plan_bounds) : [])]);
  }

  /** How near a tap must be to hit something, in metres. */
  get reach() {
    return REACH_PX / this.view.pxPerM;
  }

  setPlan(plan) {
    this.plan = plan;
    const choices = plan.floors.map(({ id }) =>
      Object.assign(
        button(floorName(plan, id), () => this.showFloor(id)),
        { ariaPressed: id === this.floor.id },
      ),
    );
    fill(this.floorPicker, choices.length > 1 && choices);
    this.redraw();
  }

  showFloor(id) {
    lastFloors.set(this.siteId, id);
    this.setPlan(this.plan);
    if (this.#followsSize) this.fit();
    this.onFloorChange();
  }

  /** Add a canvas above the others, and return a function that has it drawn again. */
  addLayer(draw) {
    const canvas = this.surface.appendChild(h("canvas"));
    const pen = canvas.getContext("2d");
    return this.addOverlay(() => {
      const [width, height] = [this.view.width, this.view.height].map((px) =>
        Math.round(px * devicePixelRatio),
      );
      if (canvas.width !== width || canvas.height !== height)
        Object.assign(canvas, { width, height });
      pen.reset();
      pen.scale(devicePixelRatio, devicePixelRatio);
      draw(pen);
    });
  }

  /** The same for something that draws itself. */
  addOverlay(draw) {
    this.#layers.push(draw);
    return () => this.#schedule([draw]);
  }

  redraw() {
    this.#schedule(this.#layers);
  }

  fit() {
    this.view.fit(this.bounds);
    this.moved();
    this.#followsSize = true;
  }

  moved() {
    this.#followsSize = false;
    const roughM = 90 / this.view.pxPerM;
    const power = 10 ** Math.floor(Math.log10(roughM));
    const lengthM = [5, 2, 1].find((step) => step * power <= roughM) * power;
    this.ruler.textContent = `${lengthM} m`;
    this.ruler.style.width = `${lengthM * this.view.pxPerM}px`;
    this.redraw();
  }

  #zoom(factor) {
    this.view.zoom(factor);
    this.moved();
  }

  #resize() {
    Object.assign(this.view, {
      width: this.surface.clientWidth,
      height: this.surface.clientHeight,
    });
    if (this.#followsSize) this.fit();
    else this.redraw();
  }

  #schedule(layers) {
    if (!this.#stale.size) requestAnimationFrame(() => this.#drawStale());
    for (const layer of layers) this.#stale.add(layer);
  }

  #drawStale() {
    const stale = [...this.#stale];
    this.#stale.clear();
    if (this.signal.aborted || !this.view.width) return;
    for (const draw of stale) draw();
  }
}
