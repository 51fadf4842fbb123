// Repeats a call to the gateway: never two at once, and none while the tab is hidden or a key is wanted.

import { session } from "./session.js";

/** `look` resolves to the milliseconds until its next turn, or to Infinity to wait for another key. */
export async function poll(look) {
  while (true) {
    while (document.hidden || session.locked) await pause(Infinity);
    const key = session.key;
    const delayMs = await look();
    if (key !== session.key) continue;
    do await pause(delayMs);
    while (delayMs === Infinity && key === session.key);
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
