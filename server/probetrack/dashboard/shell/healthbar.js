// One line on the site's health, in every view.

import { ApiError, poll, routes } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration, sentence } from "../lib/format.js";
import { link } from "./views.js";

const INTERVAL_MS = 3000;
export const LAGGING_S = 5;

export async function readHealth(api) {
  const [{ items }, status, calibration] = await Promise.all(
    ["/sniffers", "/status", "/calibration"].map((path) => api.get(path)),
  );
  return { sniffers: items, status, calibration };
}

/** The tone, and the most pressing thing to say. */
function verdict({ sniffers, status, calibration }) {
  const ailing = sniffers.filter(({ state }) => state !== "healthy");
  const isSilent = sniffers.every(({ state }) => state === "offline");
  if (!status.worker) return ["bad", "The tracker is not running"];
  if (!sniffers.length) return ["", "No sniffers yet"];
  if (sniffers.every(({ last_seen, readings }) => last_seen == null && readings != null))
    return ["", "No sniffer has reported yet"];
  if (isSilent) return ["bad", "Every sniffer is offline"];
  if (ailing.length === 1) return ["warn", `Sniffer ${ailing[0].id} is ${ailing[0].state}`];
  if (ailing.length)
    return ["warn", `${ailing.length} of ${sniffers.length} sniffers need attention`];
  if (status.lag_s > LAGGING_S) return ["warn", `Running ${duration(status.lag_s)} behind`];
  if (calibration.warnings.length)
    return ["warn", `Sniffer ${calibration.warnings[0].sniffer} may have moved`];
  return ["good", `${count(sniffers.length, "sniffer")} healthy`];
}

export class HealthBar {
  #text = h("span", { role: "status" });
  element = h("a.health-bar", this.#text);
  #stop = new AbortController();
  #siteId;

  follow(siteId) {
    if (siteId === this.#siteId) return;
    this.#stop.abort();
    [this.#siteId, this.#stop] = [siteId, new AbortController()];
    this.element.style.visibility = siteId ? "" : "hidden";
    if (!siteId) return;
    this.element.href = link(siteId, "health");
    this.#say("", "Checking…");
    const api = routes(`/sites/${siteId}`, this.#stop.signal);
    poll(this.#stop.signal, INTERVAL_MS, async () => {
      try {
        this.#say(...verdict(await readHealth(api)));
      } catch (error) {
        if (error instanceof ApiError) this.#say("bad", sentence(error.message));
        throw error;
      }
    });
  }

  #say(tone, text) {
    this.element.className = `health-bar ${tone}`;
    if (this.#text.textContent !== text) this.#text.textContent = text;
  }
}
