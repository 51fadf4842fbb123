// Repeats a call to the gateway: never two at once, and none while the tab is hidden or a key is wanted.

import { get } from "./api.js";
import { session } from "./session.js";

/** `show` takes a reply and `fail` an error. Each returns the milliseconds to wait, or Infinity for another key. */
export async function poll(path, show, fail) {
  while (true) {
    while (document.hidden || session.locked) await pause(Infinity);
    const key = session.key;
    const isCurrent = () => key === session.key; // what an earlier key may see is not shown under a later one
    const delayMs = await get(path)
      .then((reply) => isCurrent() && show(reply))
      .catch((error) => isCurrent() && fail(error));
    if (!isCurrent()) continue;
    do await pause(delayMs);
    while (delayMs === Infinity && isCurrent());
  }
}

/** Ends early when the tab is shown or hidden, or the key changes. */
async function pause(ms) {
  const over = new AbortController();
  let timer;
  await new Promise((resolve) => {
    document.addEventListener("visibilitychange", resolve, { signal: over.signal });
    session.addEventListener("changed", resolve, { signal: over.signal });
    if (ms !== Infinity) timer = setTimeout(resolve, ms);
  });
  clearTimeout(timer);
  over.abort();
}
