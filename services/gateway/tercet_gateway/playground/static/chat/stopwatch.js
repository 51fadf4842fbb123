// A reply's speed as this browser sees it, from the server's own count of tokens.

export class Stopwatch {
  #sentAt = performance.now();
  #first;
  #last;

  /** Call when output arrives, with the number of tokens so far. */
  lap(tokens) {
    if (this.#last?.tokens === tokens) return;
    this.#last = { at: performance.now(), tokens };
    this.#first ??= this.#last;
  }

  get tokens() {
    return this.#last.tokens;
  }

  get firstTokenMs() {
    return this.#first.at - this.#sentAt;
  }

  /** Of what came after the first piece, whose time is the prompt's. Null if it all came at once. */
  get tokensPerSecond() {
    const ms = this.#last.at - this.#first.at;
    return ms > 0 ? (1000 * (this.#last.tokens - this.#first.tokens)) / ms : null;
  }
}
