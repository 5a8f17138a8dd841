// Numbers and times as text. Times are shown in the site's zone, wherever the browser is.

export const NONE = "–";

const numberFormats = [0, 1, 2].map((d) => new Intl.NumberFormat([], { maximumFractionDigits: d }));
export const number = (value, digits = 0) =>
  value == null ? NONE : numberFormats[digits].format(value);
export const count = (n, one, many = `${one}s`) => `${number(n)} ${n === 1 ? one : many}`;
export const metres = (value) => (value == null ? NONE : `${number(value, 1)} m`);
export const percent = (share) => (share == null ? NONE : `${number(100 * share)}%`);
export const words = (name) => name.replaceAll(/[_-]/g, " ");
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export function floorName({ floors }, id) {
  const name = floors.find((floor) => floor.id === id)?.name ?? id;
  return /^-?\d+$/.test(name) ? `Floor ${name}` : name;
}
export const zoneName = (zone) => zone.name ?? zone.id;
/** A zone that has since been deleted goes by its id. */
export const nameOfZone = (plan, id) =>
  zoneName(plan.zones.find((zone) => zone.id === id) ?? { id });

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 90) return `${number(Math.max(seconds, 0))} s`;
  if (seconds < 5400) return `${number(seconds / 60)} min`;
  return seconds < 172_800 ? `${number(seconds / 3600, 1)} h` : `${number(seconds / 86_400)} days`;
}

export const ago = (time) => (time == null ? "never" : `${duration(Date.now() / 1000 - time)} ago`);

/** A figure from the analytics routes, which withhold small ones. */
export const people = (row, key = "people") => (row.withheld ? "under 5" : number(row[key]));

export class Clock {
  constructor(timeZone) {
    // Swedish dates read 2031-12-31 23:59:59.
    this.iso = new Intl.DateTimeFormat("sv", { timeZone, dateStyle: "short", timeStyle: "medium" });
    this.readable = new Intl.DateTimeFormat([], {
      timeZone,
      dateStyle: "medium",
      timeStyle: "medium",
    });
  }

  /** The local time with no offset, as inputs and charts take it. */
  local(time) {
    return this.iso.format(time * 1000).replace(" ", "T");
  }

  /** The inverse of `local`. The second round corrects for a change of offset near the time. */
  parse(local) {
    const asUtc = (text) => Date.parse(`${text}Z`) / 1000;
    const correct = (time) => time + asUtc(local) - asUtc(this.local(time));
    return correct(correct(asUtc(local)));
  }

  /** Takes Unix seconds or ISO 8601. */
  text(time) {
    return this.readable.format(typeof time === "string" ? Date.parse(time) : time * 1000);
  }
}
