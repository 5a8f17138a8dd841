import { empty, tile } from "../../lib/blocks.js";
import { h } from "../../lib/dom.js";
import { percent } from "../../lib/format.js";

export const nothingToShow = (advice) =>
  h("div.card", empty("Nothing to show for this period", advice));
export const NO_COUNTS =
  "Choose another period or place. Counts under five are hidden from viewers.";
export const TOO_FEW_VISITS =
  "Too few visits could be followed. Choose a longer period, or come back later.";

// A period that the sniffers heard much less of would make any other look like growth.
const COMPARABLE_COVERAGE = 0.8;
export const isComparable = (coverage, earlierCoverage) =>
  earlierCoverage >= COMPARABLE_COVERAGE * coverage;

// Less would be shown as 0%.
const LEAST_CHANGE = 0.005;

/** A figure, with how it compares with the period before. */
export function comparedTile(label, value, earlier, format) {
  if (value == null || !earlier) return tile(label, format(value), "No earlier period to compare");
  const change = value / earlier - 1;
  if (format(value) === format(earlier) || Math.abs(change) < LEAST_CHANGE)
    return tile(label, format(value), "Much the same as before");
  return tile(
    label,
    format(value),
    `${change < 0 ? "▼" : "▲"} ${percent(Math.abs(change))} from ${format(earlier)} before`,
  );
}

export const followedShare = (share) =>
  share != null &&
  `From visits that could be followed, which make up ${percent(share)} of the time that people spent here.`;
