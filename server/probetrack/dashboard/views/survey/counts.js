// Head counts, to which the estimate of people is fitted.

import { uploadable } from "../../lib/api.js";
import { card, hint } from "../../lib/blocks.js";
import { field, fileButton, form, input, select } from "../../lib/controls.js";
import { confirmed, toast } from "../../lib/dialogs.js";
import { h } from "../../lib/dom.js";
import { count, nameOfZone, number, sentence, zoneName } from "../../lib/format.js";
import { listing } from "../listing.js";

const SHOWN = 50;

export async function headCounts({ api, site, clock }) {
  const [list, reload] = await listing({
    load: () => api.get("/headcounts", { limit: SHOWN }),
    headings: ["When", "Where", "Counted", "Estimated"],
    cells: ({ time, zone, people, estimate }) => [
      clock.text(time),
      zone === null ? "Whole site" : nameOfZone(site.plan, zone),
      number(people, 1),
      number(estimate),
    ],
    none: "None yet.",
    removal: ({ id }) => ({
      verb: "Delete",
      name: "this count",
      consequence: "The estimate is fitted again without it.",
      run: () => api.delete(`/headcounts/${id}`),
    }),
  });

  /** Resolve to the response, or to undefined if the user does not confirm an implausible count. */
  async function postWithConfirmation(path, body) {
    try {
      return await api.post(path, body);
    } catch (error) {
      if (error.status !== 409) throw error;
      // The text after the semicolon is for API clients.
      const [reason] = error.message.split(";");
      const consequence = `${sentence(reason)}. It would change all estimates, past and future.`;
      if (await confirmed("Is this count correct?", consequence, "Add anyway")) {
        return api.post(path, body, { confirm: true });
      }
    }
  }

  async function add({ people, zone }, element) {
    const body = { people: +people, zone: zone || null };
    if (!(await postWithConfirmation("/headcounts", body))) return;
    element.elements.people.value = "";
    await reload();
  }

  async function upload([file]) {
    const response = await postWithConfirmation("/headcounts/upload", uploadable(file));
    if (!response) return;
    toast(`Added ${count(response.added, "head count")}.`);
    await reload();
  }

  const places = [
    ["", "Whole site"],
    ...site.plan.zones.filter((zone) => !zone.private).map((zone) => [zone.id, zoneName(zone)]),
  ];
  const fields = [
    hint(
      "Count everyone who is there now, staff included. A few counts at quiet and at busy times are enough.",
    ),
    h(
      "div.row.fields.roomy",
      input("People", {
        name: "people",
        type: "number",
        min: 0,
        inputMode: "numeric",
        required: true,
      }),
      field("Where", select(places, { name: "zone" })),
    ),
  ];
  const uploader = fileButton(
    "Upload CSV",
    { accept: ".csv", ariaLabel: "Head counts file" },
    upload,
  );
  return [
    card("Enter a head count", form(fields, "Add count", add, uploader)),
    card("Latest counts", list),
  ];
}
