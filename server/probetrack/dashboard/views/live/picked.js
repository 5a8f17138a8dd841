// The picked device: how it was placed, or why it was not.

import { ApiError, poll } from "../../lib/api.js";
import { facts, signalMeters } from "../../lib/blocks.js";
import { iconButton } from "../../lib/controls.js";
import { fill, h } from "../../lib/dom.js";
import { duration, floorName, metres, sentence } from "../../lib/format.js";
import { colour } from "../../lib/theme.js";
import { paint, sniffersOn, trace } from "../../map/plan.js";

const INTERVAL_MS = 1500;
const METHODS = { ukf: "Kalman filter (ukf)", fingerprint: "Radio map (fingerprint)" };

export class Picked {
  element = h("section", { ariaLabel: "Picked device" });
  #stop = new AbortController();
  #heard = [];
  #id;

  constructor(context, map, devices, onChange) {
    Object.assign(this, { context, map, devices, onChange });
    addEventListener("keydown", (event) => event.key === "Escape" && this.pick(), {
      signal: context.signal,
    });
  }

  get dot() {
    return this.devices.byVisit.get(this.#id);
  }

  /** Pick by visit, device or enrolled name; or nothing. */
  pick(id) {
    this.#stop.abort();
    [this.#id, this.#heard, this.#stop] = [id, [], new AbortController()];
    fill(this.element);
    this.onChange();
    if (!id) return;
    if (this.dot && this.dot.floor !== this.map.floor.id) this.map.showFloor(this.dot.floor);
    this.#render({ position: this.dot });
    this.element.scrollIntoView({ block: "nearest" });
    poll(AbortSignal.any([this.#stop.signal, this.context.signal]), INTERVAL_MS, () =>
      this.#refresh(id),
    );
  }

  /** Lines to the sniffers that heard it, thicker for louder. */
  drawLinks(pen) {
    const { dot } = this;
    const { plan, floor, view } = this.map;
    if (dot?.floor !== floor.id) return;
    for (const { id, x, y } of sniffersOn(plan, floor)) {
      const reading = this.#heard.find(({ sniffer }) => sniffer === id);
      const width = reading && Math.max((reading.rssi + 90) / 12, 0.5);
      if (width)
        paint(
          pen,
          trace(
            view,
            [
              [
                [x, y],
                [dot.x, dot.y],
              ],
            ],
            false,
          ),
          { stroke: colour("sniffer", 0.35), width },
        );
    }
  }

  async #refresh(id) {
    const answer = await this.context.api
      .get(`/devices/${encodeURIComponent(id)}/readings`)
      .catch((error) => {
        if (!(error instanceof ApiError)) throw error;
        return { reason: error.message, heard: [] };
      });
    if (id !== this.#id) return;
    this.#heard = answer.heard;
    this.#render(answer);
    this.onChange();
  }

  #render({ position, reason }) {
    fill(
      this.element,
      h(
        "div.row.spread",
        h("h2", position?.device ?? this.#id),
        iconButton("close", "Close", () => this.pick()),
      ),
      reason && h("p.note.warn", sentence(reason)),
      position &&
        facts([
          ["Heard", `${duration(this.devices.now - position.time)} ago`],
          ["Floor", floorName(this.map.plan, position.floor)],
          ["Within", `${metres(position.accuracy)}, 9 times in 10`],
          ["Placed by", METHODS[position.method] ?? position.method],
        ]),
      this.#heard.length > 0 && [h("h3", "Heard by"), signalMeters(this.#heard)],
    );
  }
}
