// One worker in the fleet view, with its rate over the last minute.

import { copyOf, fillBar, setText } from "../common/dom.js";
import * as format from "../common/format.js";

const HISTORY_MS = 60_000;
const [WIDTH, HEIGHT] = [100, 30]; // the sparkline's viewBox

export class WorkerCard {
  #parts = copyOf("worker");
  #samples = [];

  element = this.#parts.root;
  name = "";

  constructor({ id, checkpoint, revision, fingerprint }) {
    this.shortId = id.slice(0, 6);
    this.element.dataset.id = id;
    this.#parts.id.textContent = this.shortId;
    this.#parts.source.textContent = `${checkpoint}${revision ? ` at ${revision.slice(0, 8)}` : ""} · ${fingerprint}`;
  }

  /** A worker that generates nothing, such as an embedder, is measured by what it reads. */
  show(worker, generates, now) {
    const parts = this.#parts;
    setText(parts.name, this.name);
    this.element.dataset.state = worker.state;
    this.element.classList.toggle("busy", worker.running > 0);
    setText(parts.state, activity(worker));
    setText(parts.running, format.number(worker.running));
    setText(parts.waiting, format.number(worker.waiting));
    setText(parts.cache, format.percent(worker.kv_cache_usage));
    parts.cache.title = `of ${format.count(worker.kv_cache_tokens, "token")}`;
    fillBar(parts.bar, worker.kv_cache_usage);

    const rate = this.#sample(generates ? worker.generated_tokens : worker.prompt_tokens, now);
    setText(parts.rate, rate === null ? "–" : format.rate(rate));
    setText(parts.unit, generates ? "tokens/s" : "input tokens/s");
  }

  /** After a gap, a rate since the last sample would pass an average off as the present. */
  forgetHistory() {
    this.#samples = [];
  }

  get peakRate() {
    return Math.max(0, ...this.#samples.map(({ rate }) => rate ?? 0));
  }

  /** A model's workers are drawn to one `peak`, so that their lines can be compared. */
  drawHistory(peak, now) {
    const known = this.#samples.filter(({ rate }) => rate !== null);
    const points = known.map(({ at, rate }) => [WIDTH * (1 - (now - at) / HISTORY_MS), HEIGHT * (1 - rate / peak)]);
    const floor = points.length ? [WIDTH, HEIGHT, points[0][0], HEIGHT] : [];
    this.#parts.line.setAttribute("points", points.join(" "));
    this.#parts.area.setAttribute("points", [...points, ...floor].join(" "));
  }

  #sample(total, now) {
    this.#samples = this.#samples.filter(({ at }) => now - at <= HISTORY_MS);
    const last = this.#samples.at(-1);
    const rate = last && now > last.at ? (1000 * (total - last.total)) / (now - last.at) : null;
    this.#samples.push({ at: now, total, rate });
    return rate;
  }
}

/** A worker generates nothing while it reads a prompt, so its rate alone would make it look idle. */
function activity({ state, running, pending_prompt_tokens }) {
  if (state !== "ready" || !running) return state;
  return pending_prompt_tokens ? "reading input" : "busy";
}
