// One message and its answer, as the answer streams in.

import { copyOf, setText } from "./dom.js";
import * as format from "./format.js";
import { Stopwatch } from "./stopwatch.js";

export class Turn {
  #parts = copyOf("turn");
  #answer = this.#parts.answer.appendChild(new Text());
  #reasoning = this.#parts.reasoning.appendChild(new Text());
  #stopwatch = new Stopwatch();
  #tokens = 0;
  #finishReason = null;

  element = this.#parts.root;

  constructor(prompt, model) {
    this.prompt = prompt;
    this.#parts.prompt.textContent = prompt;
    this.#parts.model.textContent = model ?? "Model";
    this.element.setAttribute("aria-busy", "true");
  }

  get answer() {
    return this.#answer.data;
  }

  get begun() {
    return Boolean(this.#answer.length || this.#reasoning.length || this.#finishReason);
  }

  get messages() {
    return [
      { role: "user", content: this.prompt },
      { role: "assistant", content: this.answer },
    ];
  }

  /** Takes the chunks that arrived together. */
  add(chunks) {
    for (const { choices, usage } of chunks) {
      this.#answer.appendData(choices[0]?.delta.content ?? "");
      this.#reasoning.appendData(choices[0]?.delta.reasoning ?? "");
      this.#finishReason ??= choices[0]?.finish_reason;
      this.#tokens = usage?.completion_tokens ?? this.#tokens;
    }
    if (!this.begun) return;
    this.#parts.thinking.hidden = !this.#reasoning.length;
    this.#stopwatch.lap(this.#tokens);
    this.#showFigures();
  }

  /** Returns a note on how it ended, which is empty if the model simply finished. */
  end({ stopped = false, error = "" } = {}) {
    this.element.removeAttribute("aria-busy");
    this.#parts.error.textContent = error;
    let note = "";
    if (this.#finishReason === "length") note = "Cut off at the token limit.";
    else if (stopped && !this.#finishReason) note = "Stopped.";
    else if (!this.answer && !error) note = "The model gave no answer.";
    this.#parts.note.textContent = note;
    return note;
  }

  #showFigures() {
    const { wait, rate, count } = this.#parts;
    const { firstTokenMs, tokensPerSecond, tokens } = this.#stopwatch;
    wait.hidden = count.hidden = false;
    rate.hidden = tokensPerSecond === null;
    setText(wait.firstElementChild, format.duration(firstTokenMs));
    setText(rate.firstElementChild, format.rate(tokensPerSecond ?? 0));
    setText(count, format.count(tokens, "token"));
  }
}
