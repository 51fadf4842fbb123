// The server's errors, in the page's words. The server speaks of API fields and flags, which a user here cannot set.

const FIELD_LABELS = { temperature: "Temperature", top_p: "Top p", max_tokens: "Max tokens", seed: "Seed" };
const TOO_LONG = /maximum context length|--max-body-bytes/;
const TOO_MUCH_MEDIA = /^A prompt has \d+ \w+; the most|^The media make|^The request's media files|--max-video-pixels/;
const REWORDINGS = [
  [/^No model is ready yet\.$/, "The server is starting. Try again when its model has loaded."],
  [/ needs a render service .*/, " is starting, or waiting for a worker. Try again shortly."],
  [/ cannot serve decisions;.*/, " cannot make decisions. Choose another model."],
  [/^The state and question '(\d+)' .*? (\d+) tokens.*/, "The text and question $1 are longer than the $2 tokens that the model can read. Shorten them."],
  [/^questions has (\d+) entries; .* (\d+)\.$/, "There are $1 questions, and the most is $2."],
  [/, so lower (fps|size)\.$/, "."],
  [/\b(question) '(\d+)'/gi, "$1 $2"],
  [/\b(top_p|max_tokens)\b|^(temperature|seed)\b/g, (field) => FIELD_LABELS[field]],
  [/ \(--[\w-]+\)/g, ""],
];

/** Its message is for the user. `original` is the server's own, and `status` is 0 when the server gave no answer. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    const tooLong = status === 413 || TOO_LONG.test(message) || TOO_MUCH_MEDIA.test(message);
    super(tooLong ? "This is too long for the model. Shorten it." : reworded(message));
    this.original = message;
    this.status = status;
    this.tooLong = tooLong;
  }

  /** Whether it says that the server is away or not ready, rather than that the request is wrong. */
  get temporary() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

function reworded(message) {
  return REWORDINGS.reduce((text, [pattern, words]) => text.replace(pattern, words), message);
}
