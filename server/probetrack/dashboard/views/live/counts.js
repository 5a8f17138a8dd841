// How many people are here now, in the site and in each floor and zone.

import { poll } from "../../lib/api.js";
import { hint, meter } from "../../lib/blocks.js";
import { fill, h } from "../../lib/dom.js";
import { floorName, number, people, zoneName } from "../../lib/format.js";
import { zonesOn } from "../../map/plan.js";

const INTERVAL_MS = 2500;
const NEARLY_FULL = 0.85;

function toneOf({ people, capacity }) {
  if (!capacity || !(people >= NEARLY_FULL * capacity)) return undefined;
  return people > capacity ? "bad" : "warn";
}

export class Counts {
  total = h("section");
  places = h("section");
  #now = { time: null, items: [] };

  constructor(context, map, onChange) {
    Object.assign(this, { context, map });
    poll(context.signal, INTERVAL_MS, async () => {
      this.#now = await context.api.get("/analytics/now");
      this.render();
      onChange();
    });
  }

  #row(floor, zone = null) {
    return (
      this.#now.items.find((row) => row.zone === zone && (zone !== null || row.floor === floor)) ??
      {}
    );
  }

  figureOf(zone) {
    const row = this.#row(zone.floor, zone.id);
    if (row.withheld) return { text: "<5", tone: "muted" };
    return row.people == null ? null : { text: number(row.people), tone: toneOf(row) };
  }

  render() {
    if (this.#now.time === null) return fill(this.total, this.#nothingYet());
    const { plan, floor } = this.map;
    const whole = this.#row(null);
    fill(this.total, this.#headline(whole));
    const place = (name, row) => {
      const figure = row.capacity ? `${people(row)} / ${number(row.capacity)}` : people(row);
      return meter(name, figure, row.people / (row.capacity ?? whole.people) || 0, toneOf(row));
    };
    const zones = zonesOn(plan, floor).filter((zone) => !zone.private);
    fill(
      this.places,
      plan.floors.length > 1 && [
        h("h2", "Floors"),
        plan.floors.map(({ id }) => place(floorName(plan, id), this.#row(id))),
      ],
      zones.length > 0 && [
        h("h2", "Zones"),
        zones.map((zone) => place(zoneName(zone), this.#row(floor.id, zone.id))),
      ],
    );
  }

  #headline(whole) {
    const { clock, link, may } = this.context;
    const { stale, time, basis } = this.#now;
    return [
      h("p.figure", people(whole), h("small", stale ? " people" : " people now")),
      whole.low != null && hint(`Likely between ${number(whole.low)} and ${number(whole.high)}.`),
      stale && h("p.note.warn", `Nothing has been heard since ${clock.text(time)}.`),
      !basis.fitted &&
        may("operator") &&
        hint(
          h("a", { href: link("survey", "counts") }, "Enter a head count"),
          " to fit this to your visitors.",
        ),
    ];
  }

  #nothingYet() {
    const { site, link, may } = this.context;
    const hasSniffers = site.plan.sniffers.length > 0;
    const [advice, view, label] = hasSniffers
      ? ["Counts appear soon after the sniffers are running.", "health", "Check the sniffers"]
      : ["This site has no sniffers.", "setup", "Place sniffers"];
    return [
      h("h1", "No counts yet"),
      h("p.muted", advice),
      (hasSniffers || may("admin")) && h("a.button", { href: link(view) }, label),
    ];
  }
}
