// One question of the decisions form: its fields, and the bars of its answer.

import { copyOf, fillBar } from "./dom.js";
import * as format from "./format.js";

const OPTIONS_TITLES = { choice: "Options, one a line", score: "Levels, one a line, lowest first" };

export class Question {
  #parts = copyOf("question");

  element = this.#parts.root;

  constructor({ kind = "choice", wording = "", options = [] }, onRemove) {
    const parts = this.#parts;
    parts.kind.value = kind;
    parts.wording.value = wording;
    parts.options.value = options.join("\n");
    parts.remove.addEventListener("click", onRemove);
    this.element.addEventListener("input", () => this.#review());
    this.#review();
    this.clear();
  }

  /** `number` counts from 1. */
  place(number, removable) {
    const { title, legend, remove } = this.#parts;
    title.textContent = legend.textContent = `Question ${number}`;
    remove.setAttribute("aria-label", `Remove question ${number}`);
    remove.hidden = !removable;
  }

  focus() {
    this.#parts.wording.focus();
  }

  /** As `/v1/systemone` takes it. */
  toJSON() {
    const type = this.#parts.kind.value;
    const names = this.#options();
    const criteria = { choice: Object.fromEntries(names.map((name) => [name, null])), score: names, noul: null }[type];
    return { type, instructions: this.#parts.wording.value, criteria };
  }

  /** Empty bars, for the options as they now stand. */
  clear() {
    this.#draw(this.#names().map((name) => [name, null]));
    this.#parts.verdict.textContent = "";
  }

  /** Returns the likeliest option and its probability, in words. */
  show({ type, probabilities, score, confidence }) {
    const shares = this.#names().map((name, level) => [name, probabilities[type === "score" ? level : name]]);
    const [name, share] = shares.reduce((best, next) => (next[1] > best[1] ? next : best));
    const expected = type === "score" ? `Score ${format.number(score, 2)}, from 0 to ${shares.length - 1} · ` : "";
    this.#draw(shares, name);
    this.#parts.verdict.textContent = `${expected}Confidence ${format.percent(confidence)}`;
    return `${name}, ${format.percent(share)}`;
  }

  #draw(shares, likeliest) {
    const rows = shares.map(([name, share]) => {
      const row = copyOf("share");
      row.root.classList.toggle("likeliest", name === likeliest);
      row.name.textContent = name;
      row.figure.textContent = share === null ? "" : format.percent(share);
      fillBar(row.bar, share ?? 0);
      return row.root;
    });
    this.#parts.shares.replaceChildren(...rows);
    this.#parts.result.setAttribute("aria-hidden", likeliest === undefined);
  }

  #options() {
    return this.#parts.options.value.split("\n").map((line) => line.trim()).filter(Boolean);
  }

  #names() {
    return this.#parts.kind.value === "noul" ? ["yes", "no"] : this.#options();
  }

  #review() {
    const { kind, options, optionsField, optionsTitle } = this.#parts;
    const names = this.#names();
    optionsField.hidden = options.disabled = kind.value === "noul";
    optionsTitle.textContent = OPTIONS_TITLES[kind.value] ?? "";
    // Choices travel as an object's keys, so the server would never learn of a repeat.
    options.setCustomValidity(new Set(names).size < names.length ? "Two of these lines are the same." : "");
  }
}
