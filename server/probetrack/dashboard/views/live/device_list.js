import { hint } from "../../lib/blocks.js";
import { button } from "../../lib/controls.js";
import { fill, h } from "../../lib/dom.js";
import { duration, floorName, number } from "../../lib/format.js";

const SHOWN = 30;
// Any other device is enrolled or named by its source, and is listed first.
const PSEUDONYM = /^[0-9a-f]{16}$/;

export class DeviceList {
  #search = h("input", {
    type: "search",
    placeholder: "Search by name or id",
    ariaLabel: "Search devices",
  });
  #total = h("span.muted", {
    title: "Open visits. A phone that changes its address may have several.",
  });
  #rows = h("div.list");

  constructor(devices, picked) {
    Object.assign(this, { devices, picked });
    this.#search.oninput = () => this.render();
    this.element = h(
      "section",
      h("div.row.spread", h("h2", "Devices"), this.#total),
      this.#search,
      this.#rows,
    );
  }

  render() {
    const { byVisit, now } = this.devices;
    this.#total.textContent = number(byVisit.size);
    // Rows must not change between the press and the release of a click.
    if (this.#rows.matches(":active")) return;
    const typed = this.#search.value.trim();
    const wanted = typed.toLowerCase();
    const [named, others] = [[], []];
    for (const dot of byVisit.values()) {
      if (wanted && !dot.device.toLowerCase().includes(wanted) && !dot.visit.includes(wanted))
        continue;
      (PSEUDONYM.test(dot.device) ? others : named).push(dot);
    }
    const found = [...named, ...others];
    const { plan } = this.picked.map;
    const row = (dot) =>
      button(
        [
          h("span", dot.device),
          h("span.muted.small", `${floorName(plan, dot.floor)} · ${duration(now - dot.time)}`),
        ],
        () => this.picked.pick(dot.visit),
      );
    fill(
      this.#rows,
      found.slice(0, SHOWN).map(row),
      found.length > SHOWN && hint(`and ${number(found.length - SHOWN)} more`),
      !found.length &&
        (typed
          ? button(h("span", `Not on the map. Look up “${typed}”`), () => this.picked.pick(typed))
          : hint("None on the map now.")),
    );
  }
}
