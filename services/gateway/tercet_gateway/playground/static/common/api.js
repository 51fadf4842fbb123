// Calls to the gateway. Paths are relative to the page, so that they hold behind a proxy's prefix.

import { ApiError } from "./errors.js";
import { session } from "./session.js";

const GET_TIMEOUT_MS = 10_000;

/** How long an answer may stand still before the page says that it waits. */
export const STALL_MS = 3000;

export async function get(path, key = session.key) {
  return json(await request(path, key, { cache: "no-store", signal: AbortSignal.timeout(GET_TIMEOUT_MS) }));
}

export async function post(path, body, signal) {
  return json(await send(path, body, signal));
}

/** Yields the events of a streamed reply, as a list for each piece that the network delivers. */
export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let ended = false;
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    const data = lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length).trim());
    ended ||= data.includes("[DONE]");
    const events = data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    yield events.filter((event) => !event.error);
    const failure = events.find((event) => event.error)?.error;
    if (failure) throw new ApiError(failure.message, failure.code);
  }
  if (!ended) throw new ApiError("The connection was lost before the answer ended.");
}

function send(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return request(path, session.key, { method: "POST", headers, body: JSON.stringify(body), signal });
}

async function request(path, key, options) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError("The gateway does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error page is not JSON
  if (response.status === 401) {
    session.refused(key);
    throw new ApiError(key ? "The server does not know that key." : "The server needs a key.", 401);
  }
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  const waitS = response.status === 429 && Number(response.headers.get("Retry-After"));
  throw new ApiError(waitS > 1 ? `${message} Try again in ${waitS} s.` : message, response.status);
}

function json(response) {
  return response.json().catch(() => {
    throw new ApiError("The server's answer could not be read.");
  });
}
