// A line that says what was just removed, with a button that brings it back. Each press goes one step further back.

import { announce, copyOf } from "./dom.js";

export class Undo {
  #parts = copyOf("undo");
  #steps = [];

  constructor(parent) {
    parent.prepend(this.#parts.root);
    this.#parts.button.addEventListener("click", () => {
      const { restore } = this.#steps.pop();
      this.#show();
      restore();
    });
  }

  offer(text, restore) {
    this.#steps.push({ text, restore });
    this.#show();
    announce(`${text} You can undo this.`);
  }

  clear() {
    this.#steps = [];
    this.#show();
  }

  #show() {
    this.#parts.root.hidden = !this.#steps.length;
    this.#parts.text.textContent = this.#steps.at(-1)?.text ?? "";
  }
}
