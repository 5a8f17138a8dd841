// The Health view: the tracker, each sniffer with its likely fix, and input that was left out.

import { poll } from "../lib/api.js";
import { badge, card, empty, hint, table, tile } from "../lib/blocks.js";
import { button, iconButton } from "../lib/controls.js";
import { confirmed, toast } from "../lib/dialogs.js";
import { fill, h } from "../lib/dom.js";
import { ago, duration, NONE, number, percent, sentence, words } from "../lib/format.js";
import { LAGGING_S, readHealth } from "../shell/healthbar.js";
import { showJoinLine } from "./joining.js";

const INTERVAL_MS = 3000;
// Worst first.
const TONES = { offline: "bad", deaf: "bad", lagging: "warn", unknown: "warn", healthy: "good" };
const rank = ({ state }) => Object.keys(TONES).indexOf(state);
const sum = (counts) => counts && Object.values(counts).reduce((a, b) => a + b, 0);

function tiles({ sniffers, status }) {
  const positions = status.positions == null ? "" : `${number(status.positions)} positions so far`;
  const healthy = sniffers.filter(({ state }) => state === "healthy").length;
  return h(
    "div.tiles",
    status.worker
      ? tile("Tracker", "Running", positions, "good")
      : tile("Tracker", "Stopped", "Start probetrack serve, or probetrack worker.", "bad"),
    tile(
      "Lag",
      duration(status.lag_s),
      "behind the sniffers",
      status.lag_s > LAGGING_S ? "warn" : "",
    ),
    tile(
      "Sniffers",
      `${healthy} of ${sniffers.length}`,
      "are healthy",
      healthy < sniffers.length ? "warn" : "",
    ),
    status.dropped && tile("Dropped input", number(sum(status.dropped)), "readings and batches"),
    status.dropped && tile("Refined", percent(status.refined_share), "of ended visits"),
  );
}

function actions(context, { id, state, joined }) {
  async function revoke() {
    if (!(await confirmed(`Revoke ${id}?`, "It can send nothing until it joins again.", "Revoke")))
      return;
    await context.api.delete(`/sniffers/${encodeURIComponent(id)}/credentials`);
    toast(`Revoked ${id}.`);
  }
  if (state === "unknown" || !context.may("admin")) return "";
  return h(
    "div.actions",
    joined && iconButton("remove", `Revoke ${id}`, revoke),
    button("Join line", () => showJoinLine(context, id)),
  );
}

function snifferTable(context, sniffers) {
  if (!sniffers.length) {
    const action =
      context.may("admin") &&
      h("a.button.primary", { href: context.link("setup") }, "Place sniffers");
    return empty(
      "No sniffers yet",
      "Place them on the plan, then run each one's join line.",
      action,
    );
  }
  const row = (sniffer) => [
    h("b", sniffer.id),
    badge(sentence(sniffer.state), TONES[sniffer.state]),
    sniffer.fix && h("p.small", sniffer.fix),
    sniffer.readings == null ? NONE : h("time", ago(sniffer.last_seen)),
    number(sniffer.readings),
    typeof sniffer.status?.frames_per_s === "number"
      ? number(sniffer.status.frames_per_s, 1)
      : NONE,
    sniffer.clock_offset_s == null ? NONE : `${number(sniffer.clock_offset_s, 1)} s`,
    number(sum(sniffer.skipped)),
    actions(context, sniffer),
  ];
  const headings = [
    "Sniffer",
    "State",
    "Likely fix",
    "Last seen",
    "Readings",
    "Frames/s",
    "Clock offset",
    "Dropped",
    "",
  ];
  return table(headings, sniffers.toSorted((a, b) => rank(a) - rank(b)).map(row));
}

function droppedTable({ dropped }) {
  if (!dropped) return hint("Counts of readings require the operator role.");
  const causes = Object.entries(dropped).filter(([, total]) => total > 0);
  if (!causes.length) return hint("Nothing has been dropped.");
  return table(
    ["Cause", "Count"],
    causes.map(([cause, total]) => [sentence(words(cause)), number(total)]),
  );
}

export function show(context) {
  const page = h("div.page", h("h1", "Health"));
  poll(context.signal, INTERVAL_MS, async () => {
    const health = await readHealth(context.api);
    if (page.querySelector("button:active")) return;
    fill(
      page,
      h("h1", "Health"),
      tiles(health),
      health.calibration.warnings.map(({ sniffer, message }) =>
        h("p.note.warn", h("b", `${sniffer}: `), message),
      ),
      card("Sniffers", snifferTable(context, health.sniffers)),
      card("Dropped input", droppedTable(health.status)),
      health.calibration.outcome &&
        card(
          "Self-calibration",
          h("p", sentence(health.calibration.outcome)),
          hint(`Checked ${ago(health.calibration.checked)}.`),
        ),
    );
  });
  return page;
}
