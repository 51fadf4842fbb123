// One message and its answer, as the answer streams in.

import { STALL_MS } from "../common/api.js";
import { announce, copyOf, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { previewOf } from "../media/preview.js";
import { Stopwatch } from "./stopwatch.js";

export class Turn {
  #parts = copyOf("turn");
  #answer = this.#parts.answer.appendChild(new Text());
  #reasoning = this.#parts.reasoning.appendChild(new Text());
  #stopwatch = new Stopwatch();
  #tokens = 0;
  #finishReason = null;
  #contextLength;
  #contextUsed = 0;
  #stall; // the timer that says when the answer stands still

  element = this.#parts.root;

  constructor(prompt, attachments, model, contextLength) {
    this.prompt = prompt;
    this.attachments = attachments;
    this.#contextLength = contextLength;
    this.#watchForStall();
    this.#parts.attachments.append(...attachments.map((one) => previewOf(one)));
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

  get question() {
    if (!this.attachments.length) return { role: "user", content: this.prompt };
    const text = this.prompt.trim() ? [{ type: "text", text: this.prompt }] : [];
    return { role: "user", content: [...this.attachments.map(({ part }) => part), ...text] };
  }

  get messages() {
    return [this.question, { role: "assistant", content: this.answer }];
  }

  /** Takes the chunks that arrived together. */
  add(chunks) {
    const tokensBefore = this.#tokens;
    for (const { choices, usage } of chunks) {
      this.#answer.appendData(choices[0]?.delta.content ?? "");
      this.#reasoning.appendData(choices[0]?.delta.reasoning ?? "");
      this.#finishReason ??= choices[0]?.finish_reason;
      this.#tokens = usage?.completion_tokens ?? this.#tokens;
      this.#contextUsed = usage?.total_tokens ?? this.#contextUsed;
    }
    if (this.#tokens > tokensBefore) this.#watchForStall();
    if (!this.begun) return;
    this.#parts.thinking.hidden = !this.#reasoning.length;
    this.#stopwatch.lap(this.#tokens);
    this.#showFigures();
  }

  /** Returns a note on how it ended, which is empty if the model simply finished. */
  end({ stopped = false, failure = null }) {
    clearTimeout(this.#stall);
    this.element.removeAttribute("aria-busy");
    this.#parts.error.textContent = failure?.message ?? "";
    const full = this.#contextUsed >= this.#contextLength;
    let note = "";
    if (this.#finishReason === "length") note = full ? "Cut off, since the chat is full." : "Cut off at the token limit.";
    else if (stopped && !this.#finishReason) note = "Stopped.";
    else if (!this.answer && !failure) note = "The model gave no answer.";
    this.#parts.note.textContent = note;
    return note;
  }

  /** A turn that is left out stays on the page, but is not sent to the model. */
  get leftOut() {
    return !this.#parts.leftOut.hidden;
  }

  set leftOut(value) {
    this.#parts.leftOut.hidden = !value;
  }

  #watchForStall() {
    const { note } = this.#parts;
    const words = this.#tokens ? "Waiting for a worker…" : "Waiting for a worker to read the chat…";
    setText(note, "");
    clearTimeout(this.#stall);
    this.#stall = setTimeout(() => {
      setText(note, words);
      announce(words);
    }, STALL_MS);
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
