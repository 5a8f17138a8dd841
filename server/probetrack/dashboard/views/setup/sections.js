// The parts of the Set up panel below the inspector.

import { hint } from "../../lib/blocks.js";
import { button, downloadLink, fileButton, iconButton } from "../../lib/controls.js";
import { toast } from "../../lib/dialogs.js";
import { h } from "../../lib/dom.js";
import { floorName, zoneName } from "../../lib/format.js";
import { icon } from "../../lib/icons.js";
import { addFloor, placeImage, removeFloor } from "./edits.js";
import { LENGTH, setting, timezoneField } from "./fields.js";
import { floorIn } from "./shapes.js";
import { IMAGE_FILES, readSiteFile, SITE_FILES, sendImage, sendImages } from "./sitefile.js";
import { moveImageTool, scaleTool } from "./tools.js";

const FEWEST_SNIFFERS = 3;

export function nextSteps({ plan, draft, context }) {
  const linkTo = (view, label) => h("a", { href: context.link(view) }, label);
  if (draft.saved.plan.sniffers.length) {
    return hint(
      "Select a sniffer for its join line. ",
      linkTo("health", "Health"),
      " shows which are running.",
    );
  }
  const steps = [
    [
      plan.floors.some((floor) => floor.plan_image || floor.walls.length),
      "Upload a plan and set its scale, or draw one",
    ],
    [
      plan.sniffers.length >= FEWEST_SNIFFERS,
      ["Place three or more sniffers; ", linkTo("coverage", "Coverage"), " shows where"],
    ],
    [plan.zones.length > 0, "Draw the zones to count people in"],
    [false, "Save, then run each sniffer's join line"],
  ];
  const items = steps.map(([isDone, text]) =>
    h(isDone ? "li.good.muted" : "li", icon(isDone ? "done" : "todo"), h("span", text)),
  );
  return [h("h2", "Next steps"), h("ol.steps.small", items)];
}

export function floorSection(editor) {
  const { draft, map, floor, plan, context } = editor;
  const set = (values) => draft.change((copy) => Object.assign(floorIn(copy, floor), values));

  async function upload([file]) {
    const name = await sendImage(context.site.id, file);
    const image = await map.images.load(name);
    draft.change((copy) => placeImage(copy, floorIn(copy, floor), name, image));
    map.fit();
    editor.use(scaleTool(editor));
  }

  function rename(name) {
    if (plan.floors.some((other) => other.id !== floor.id && (other.name ?? other.id) === name))
      return toast(`There is already a floor ${name}.`, "bad");
    set({ name });
  }

  function add() {
    draft.change((copy) => addFloor(copy, floor, draft.saved.plan));
    map.showFloor(draft.plan.floors.at(-1).id);
  }

  function remove() {
    editor.select(null);
    draft.change((copy) => removeFloor(copy, floor));
  }

  return [
    h(
      "div.row.spread",
      h("h2", floorName(plan, floor.id)),
      h(
        "div",
        plan.floors.length > 1 && iconButton("remove", "Delete this floor", remove),
        iconButton("plus", "Add a floor", add),
      ),
    ),
    h(
      "div.row.fields",
      setting(
        "Floor name",
        floor.name ?? floor.id,
        { required: true, maxLength: 64, pattern: ".*\\S.*" },
        rename,
      ),
      setting("Elevation (m)", floor.elevation_m, { ...LENGTH, required: true }, (elevation_m) =>
        set({ elevation_m }),
      ),
    ),
    h(
      "div.row",
      fileButton(floor.plan_image ? "Replace" : "Upload plan", IMAGE_FILES, upload),
      floor.plan_image
        ? [
            button("Align", () => editor.use(moveImageTool(editor))),
            button("Remove", () => set({ plan_image: null, plan_bounds: null })),
          ]
        : hint("PNG, JPEG or PDF"),
    ),
  ];
}

export function contents(editor) {
  const { plan, floor } = editor;
  const entry = (kind, index, name, detail) =>
    Object.assign(
      button([h("span", name), h("span.muted.small", detail)], () =>
        editor.select({ kind, index }),
      ),
      {
        ariaPressed: editor.selection?.kind === kind && editor.selection.index === index,
      },
    );
  const sniffers = plan.sniffers.flatMap((sniffer, index) => {
    if (sniffer.x == null) return entry("sniffer", index, sniffer.id, "not placed");
    return (sniffer.floor ?? plan.floors[0].id) === floor.id
      ? entry("sniffer", index, sniffer.id, "sniffer")
      : [];
  });
  const zones = plan.zones.flatMap((zone, index) =>
    zone.floor === floor.id ? entry("zone", index, zoneName(zone), "zone") : [],
  );
  const all = [...zones, ...sniffers];
  return all.length ? [h("h2", "On this floor"), h("div.list", all)] : [];
}

export function siteSection(editor) {
  const { draft, plan, map, context } = editor;
  const set = (values) => draft.change((copy) => Object.assign(copy, values));

  async function importFile(files) {
    const imported = await readSiteFile(files);
    await sendImages(context.site.id, imported, files, { rename: true });
    editor.select(null);
    draft.replace(imported);
    map.fit();
    toast("Imported. Save to put it to use.");
  }

  return [
    h("h2", "Site"),
    setting("Site name", plan.name, { required: true, maxLength: 200 }, (name) => set({ name })),
    h(
      "div.row.fields",
      timezoneField(plan.timezone, { onchange: ({ target }) => set({ timezone: target.value }) }),
      setting(
        "Wi-Fi channel",
        plan.channel,
        { type: "number", min: 1, max: 233, required: true },
        (channel) => set({ channel }),
      ),
    ),
    h(
      "div.row",
      fileButton("Import", SITE_FILES, importFile),
      downloadLink("Export", context.api.url("/site-file")),
    ),
    hint("Export gives the saved site as a TOML file."),
  ];
}
