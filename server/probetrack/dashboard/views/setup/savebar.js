// Undo, redo and Save, and what happens when a save is refused.

import { ApiError } from "../../lib/api.js";
import { button, iconButton } from "../../lib/controls.js";
import { confirmed, dialog, toast } from "../../lib/dialogs.js";
import { h } from "../../lib/dom.js";
import { sentence } from "../../lib/format.js";
import { KINDS } from "./shapes.js";

export function saveBar(editor, title) {
  const { draft, context } = editor;
  const problem = h("p.note.bad", { role: "alert" });

  async function save() {
    problem.textContent = "";
    if (!draft.isChanged) return;
    try {
      const { plan } = draft;
      if (!(await confirmErasure(context.api, plan))) return;
      // The confirmation does not cover an edit made while the server was being asked.
      if (draft.plan !== plan) return save();
      await draft.save(context.api);
      toast("Saved. The tracker takes it up at once.");
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (error.status === 409) return (await settleConflict(editor)) && save();
      problem.textContent = `Not saved, and your drawing is kept. ${sentence(error.message)}`;
      selectCulprit(editor, error.message);
    }
  }

  const undo = iconButton("undo", "Undo", () => editor.travel("undo"));
  const redo = iconButton("redo", "Redo", () => editor.travel("redo"));
  // It is never disabled: pressing it is also what commits the field being typed in.
  const saver = button("Save", save);
  editor.watch(() => {
    undo.disabled = !draft.past.length;
    redo.disabled = !draft.future.length;
    saver.className = draft.isChanged ? "primary" : "muted";
    saver.textContent = draft.isChanged ? "Save" : "Saved";
    if (!draft.isChanged) problem.textContent = "";
  });
  return h(
    "section.pinned",
    h("div.row.spread", h("h1", title), h("div.row", undo, redo, saver)),
    problem,
  );
}

/** Resolve to whether `plan` may be saved: it erases no positions, or the user accepts that. */
async function confirmErasure(api, plan) {
  if (!plan.zones.some((zone) => zone.private)) return true;
  const { zones } = await api.post("/zone-erasures/preview", { plan });
  if (!zones.length) return true;
  const names = plan.zones.filter(({ id }) => zones.includes(id)).map(({ id, name }) => name ?? id);
  return confirmed(
    "Erase earlier positions?",
    `Saving erases every stored position and device event in or near: ${names.join(", ")}. ` +
      "Counts are kept. This cannot be undone.",
    "Erase and save",
  );
}

/** Resolve to whether to save again. */
async function settleConflict(editor) {
  const { draft, context } = editor;
  const newer = await context.api.get("");
  const { theirs, both } = draft.compare(newer);
  const choice = await dialog("Someone else saved this site", (close) => [
    h("p", `They changed: ${theirs.join(", ") || "nothing"}.`),
    both.length
      ? h("p.note.warn", `Saving yours replaces their ${both.join(" and ")}.`)
      : h("p.note", "You changed other things, so saving keeps their work too."),
    h(
      "div.row",
      button("Keep editing", () => close()),
      button("Load theirs", () => close("theirs")),
      button("Save mine", () => close("mine"), both.length ? "danger" : "primary"),
    ),
  ]);
  if (!choice) return false;
  editor.select(null);
  draft.rebase(newer, { keepMine: choice === "mine" });
  return choice === "mine";
}

/** Select what a refusal names, such as `plan.floors[1].walls[7]` or `plan.zones[2]`. */
function selectCulprit(editor, message) {
  const [, floorIndex, key, index] =
    message.match(/^plan\.(?:floors\[(\d+)\]\.)?(\w+)\[(\d+)\]/) ?? [];
  const kind = Object.keys(KINDS).find((name) => KINDS[name].key === key);
  if (!kind) return;
  const item = editor.plan[key]?.[index];
  editor.map.showFloor(editor.plan.floors[floorIndex]?.id ?? item?.floor ?? item?.floors?.[0]);
  editor.select({ kind, index: +index });
}
