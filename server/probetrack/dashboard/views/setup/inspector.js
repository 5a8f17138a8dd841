// The settings of whatever is selected.

import { hint } from "../../lib/blocks.js";
import { button, checkbox, iconButton } from "../../lib/controls.js";
import { h } from "../../lib/dom.js";
import { floorName } from "../../lib/format.js";
import { showJoinLine } from "../joining.js";
import { freeId, LENGTH, setting } from "./fields.js";
import { KINDS } from "./shapes.js";

const RESHAPING =
  "Drag a corner to move it, or a midpoint to add one. Shift-click removes a corner, and Alt turns snapping off.";

export function inspector(editor) {
  if (!editor.selected) return [];
  const { kind } = editor.selection;
  const [item, change] = [editor.selected, editor.changerOfSelected()];
  const set = (values) => change((copy) => Object.assign(copy, values));
  const own = (label, key, properties, help) =>
    setting(label, item[key], properties, (value) => set({ [key]: value }), help);
  const remove =
    editor.mayRemoveSelected && iconButton("remove", "Delete", () => editor.removeSelected());
  const details = { sniffer: snifferDetails, zone: zoneDetails, stairs: stairsDetails }[kind];
  return [
    h("div.row.spread", h("h2", KINDS[kind].label), remove),
    details?.({ editor, item, set, own }),
    kind !== "sniffer" && hint(RESHAPING),
  ];
}

function snifferDetails({ editor, item, set, own }) {
  const place = () => {
    const [x, y] = editor.map.view.centre.map(Math.round);
    set({ floor: editor.floor.id, x, y });
  };
  const isSaved = editor.draft.saved.plan.sniffers.some(({ id }) => id === item.id);
  const coordinate = (key) => own(`${key} (m)`, key, { ...LENGTH, required: true });
  return [
    own(
      "Name",
      "id",
      { required: true, maxLength: 64 },
      isSaved && "A renamed sniffer must join again.",
    ),
    item.x == null && [
      hint("It has no position. Place it, or let calibration find it."),
      button("Place on this floor", place),
    ],
    h(
      "div.row.fields",
      { style: "flex-wrap: nowrap" },
      item.x != null && [coordinate("x"), coordinate("y")],
      own("Height (m)", "height_m", { ...LENGTH, placeholder: 2.5 }),
    ),
    isSaved
      ? button("Get join line", () => showJoinLine(editor.context, item.id))
      : hint("Save the site to get its join line."),
  ];
}

function zoneDetails({ editor, item, set, own }) {
  // Stored figures are under a zone's id, so the id follows the name only until the first save.
  const saved = editor.draft.saved.plan.zones;
  const isSaved = saved.some(({ id }) => id === item.id);
  const taken = [...editor.plan.zones, ...saved]
    .filter((zone) => zone !== item)
    .map(({ id }) => id);
  const rename = (name) =>
    set({ name, id: isSaved || !name ? item.id : freeId(name, taken, "zone") });
  return [
    h(
      "div.row.fields",
      setting("Name", item.name, { maxLength: 200, placeholder: item.id }, rename),
      own("Capacity", "capacity", { type: "number", min: 1, placeholder: "None" }),
    ),
    checkbox("Private: no device is shown or stored here", {
      checked: item.private,
      onchange: ({ target }) => set({ private: target.checked }),
    }),
    checkbox("Entrance: visitors enter and leave here", {
      checked: item.entrance,
      onchange: ({ target }) => set({ entrance: target.checked }),
    }),
  ];
}

function stairsDetails({ editor, item, set }) {
  return editor.plan.floors.map(({ id }) => {
    const checked = item.floors.includes(id);
    const onchange = () =>
      set({ floors: checked ? item.floors.filter((other) => other !== id) : [...item.floors, id] });
    return checkbox(floorName(editor.plan, id), {
      checked,
      disabled: checked && item.floors.length <= 2,
      onchange,
    });
  });
}
