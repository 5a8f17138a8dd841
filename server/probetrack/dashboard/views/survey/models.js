// Calibrating, and the radio models that it has made.

import { uploadable } from "../../lib/api.js";
import { badge, card, hint, table, tile } from "../../lib/blocks.js";
import { button, fileButton, form } from "../../lib/controls.js";
import { toast } from "../../lib/dialogs.js";
import { fill, h } from "../../lib/dom.js";
import { count, metres, NONE, number } from "../../lib/format.js";
import { listing } from "../listing.js";

const ORIGINS = {
  survey: "Survey",
  traffic: "Live traffic",
  import: "Imported",
  usual: "Usual values",
};
const decibels = (value) => (value == null ? NONE : `${number(value, 1)} dB`);

function comparison({ before_m, after_m, before_db, after_db, model }) {
  const isWorse = after_m > before_m && before_m !== null;
  return [
    after_m !== null &&
      h(
        "div.tiles",
        tile("Error before", metres(before_m), `signal off by ${decibels(before_db)}`),
        tile(
          "Error after",
          metres(after_m),
          `signal off by ${decibels(after_db)}`,
          isWorse ? "warn" : "good",
        ),
      ),
    hint(
      `Version ${model.version} is now in use. `,
      after_m === null
        ? "With no survey, its error cannot be measured."
        : "Errors are measured at points that were held out of the fit.",
    ),
    isWorse &&
      h(
        "p.note.warn",
        "It does worse than the last. Record more points, or go back to that version.",
      ),
    model.notes.map((note) => h("p.note", note)),
  ];
}

export async function models({ api, clock }) {
  const [versions, outcome, basis] = [h("div"), h("div.stack", { ariaLive: "polite" }), h("p")];

  async function showVersions() {
    async function use(version) {
      await api.post(`/models/${version}/use`);
      fill(outcome);
      await showVersions();
    }
    const rows = (await api.get("/models")).items.map((model) => [
      `${model.version}: ${ORIGINS[model.origin] ?? model.origin}`,
      model.created ? h("time", clock.text(model.created)) : NONE,
      metres(model.held_out_m),
      h(
        "div.actions",
        model.in_use ? badge("In use", "good") : button("Use", () => use(model.version)),
      ),
    ]);
    fill(versions, table(["Version", "Made", "Held-out error", ""], rows));
  }

  const [files, reloadFiles] = await listing({
    async load() {
      const { items } = await api.get("/survey");
      const uploaded = items.filter(({ kind }) => kind === "file");
      basis.textContent = items.length
        ? `From ${count(items.length - uploaded.length, "survey point")} and ${count(uploaded.length, "file")}.`
        : "No survey points are stored, so this learns what it can from recent visitors' devices.";
      return { items: uploaded };
    },
    headings: ["Uploaded", "Readings"],
    cells: ({ created, readings }) => [clock.text(created), number(readings)],
    none: "A survey made with other tools can be added as a CSV file.",
    removal: ({ id }) => ({
      verb: "Delete",
      name: "this file",
      consequence: "Later calibrations leave it out.",
      run: () => api.delete(`/survey/${id}`),
    }),
  });

  async function calibrate() {
    fill(outcome, hint("Calibrating. This can take half a minute."));
    fill(outcome, comparison(await api.post("/calibrate", {}).finally(() => fill(outcome))));
    await showVersions();
  }

  async function upload([file]) {
    toast(
      `Added ${count((await api.post("/survey/upload", uploadable(file))).readings, "reading")}.`,
    );
    await reloadFiles();
  }

  await showVersions();
  return [
    card("Calibrate", form(basis, "Calibrate now", calibrate), outcome),
    card("Radio models", versions),
    card(
      "Survey files",
      files,
      h("div", fileButton("Upload CSV", { accept: ".csv", ariaLabel: "Survey file" }, upload)),
    ),
  ];
}
