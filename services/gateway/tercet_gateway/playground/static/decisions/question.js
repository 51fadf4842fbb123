// One question of the decisions form: its fields, and the bars of its answer.

import { copyOf, fillBar } from "../common/dom.js";
import * as format from "../common/format.js";

const OPTIONS_TITLES = { choice: "Options, one a line", score: "Levels, one a line, lowest first" };
const LOW_LABEL_MASS = 0.5;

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
    this.element.scrollIntoView({ block: "nearest" });
    this.#parts.wording.focus();
  }

  revealAnswer() {
    this.#parts.result.scrollIntoView({ block: "nearest" });
  }

  /** As the constructor takes them. */
  get fields() {
    return { kind: this.#parts.kind.value, wording: this.#parts.wording.value, options: this.#options() };
  }

  /** As `/v1/systemone` takes it. */
  toJSON() {
    const type = this.#parts.kind.value;
    const names = this.#options();
    const criteria = { choice: keysInOrder(names), score: names, noul: null }[type];
    return { type, instructions: this.#parts.wording.value, criteria };
  }

  /** Empty bars, for the options as they now stand. */
  clear() {
    this.#draw(this.#names().map((name) => [name, null]));
    this.#parts.verdict.textContent = this.#parts.doubt.textContent = "";
  }

  /** Returns the likeliest option and its probability, in words. */
  show({ type, probabilities, score }, { label_mass }) {
    const shares = this.#names().map((name, level) => [name, probabilities[type === "score" ? level : name]]);
    const [name, share] = shares.reduce((best, next) => (next[1] > best[1] ? next : best));
    this.#draw(shares, name);
    this.#parts.verdict.textContent = type === "score" ? average(shares, score) : "";
    this.#parts.doubt.textContent = label_mass < LOW_LABEL_MASS ? doubt(label_mass) : "";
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

/** An object whose JSON has its keys in this order. A plain one would put those like "404" first, and sort them. */
function keysInOrder(names) {
  return new Proxy(Object.fromEntries(names.map((name) => [name, null])), { ownKeys: () => [...new Set(names)] });
}

/** In the user's own levels. The server's `score` counts them from 0. */
function average(shares, score) {
  const mean = shares.reduce((sum, [name, share]) => sum + format.parse(name) * share, 0);
  // A level such as "1,000" may be a thousand or one.
  const numeric = !Number.isNaN(mean) && !shares.some(([name]) => /^[+-]?[1-9]\d{0,2}[.,]\d{3}$/.test(name));
  if (!numeric) return `Score: nearest to “${shares[Math.round(score)][0]}”, on average`;
  return `Score ${format.number(mean, 2)}, from ${shares[0][0]} to ${shares.at(-1)[0]}`;
}

function doubt(labelMass) {
  return `The model would rather say something else. These answers together had ${format.percent(labelMass)} of its probability.`;
}
