import { badge, card, hint } from "../../lib/blocks.js";
import { checkbox, field, form, input, select } from "../../lib/controls.js";
import { h } from "../../lib/dom.js";
import { listing } from "../listing.js";

export async function enrolled({ api }) {
  const [list, reload] = await listing({
    load: () => api.get("/enrolled"),
    headings: ["Name", "Category", "Address"],
    cells: ({ name, category, address }) => [
      name ?? badge("Excluded"),
      category ?? "",
      h("code", address),
    ],
    none: "None yet. Enrol a tag, a trolley or your own phone to see it by name.",
    removal: ({ name, address }) => ({
      verb: "Remove",
      name: name ?? address,
      consequence: name
        ? "All that is stored under its name is erased."
        : "It will be counted like any other.",
      run: () => api.post("/enrolled/remove", { address }),
    }),
  });

  const name = input("Name", {
    name: "name",
    required: true,
    maxLength: 64,
    placeholder: "Trolley 4",
  });
  const category = select(
    [
      ["asset", "Asset: never a person"],
      ["staff", "Staff: in occupancy only"],
      ["visitor", "Visitor"],
    ],
    { name: "category" },
  );
  function allowName(isAllowed) {
    name.control.disabled = !isAllowed;
    category.disabled = !isAllowed;
  }

  async function enrol(values, element) {
    await api.post("/enrolled", { ...values, excluded: "excluded" in values });
    element.reset();
    allowName(true);
    await reload();
  }

  const fields = [
    h(
      "div.row.fields.roomy",
      input("MAC address", { name: "address", required: true, placeholder: "00:00:5e:00:53:01" }),
      name,
      field("Category", category),
    ),
    checkbox("Exclude it instead: erase its data, and never count it", {
      name: "excluded",
      onchange: ({ target }) => allowName(!target.checked),
    }),
    hint(
      "Enrol a person's device only with their consent. A phone keeps one address only while it is joined to a network.",
    ),
  ];
  return [card("Enrolled devices", list), card("Enrol a device", form(fields, "Enrol", enrol))];
}
