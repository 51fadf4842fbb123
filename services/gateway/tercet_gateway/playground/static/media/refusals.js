// Why a file cannot be attached or sent, in words that name it.

import * as format from "../common/format.js";
import { chosenModel, mediaKinds } from "../frame/models.js";
import { bytesToSend } from "./attachment.js";
import { anyOf, kindOf, KINDS, oneOf } from "./kinds.js";

const MAX_BODY_BYTES = 64 * 2 ** 20; // the most that --max-body-bytes can be
const SERVER_NOUNS = { image: "image", video: "video", recording: "audio" };
const ABOUT_ONE = /^(?:The (image|video|recording)|Of \d+ different (image|video|recording)s, number (\d+)) (.*)/;

export const quoted = (files) => new Intl.ListFormat("en").format(files.map(({ name }) => `“${name}”`));

/** Empty if the file may join those that are `attached`. It reads nothing of the file. */
export function refusalOf(file, attached) {
  const [name, kind, taken] = [quoted([file]), kindOf(file), mediaKinds()];
  if (!taken) return `${name} cannot be attached until a model is ready.`;
  if (!taken.length) return `${name} cannot be attached, since ${chosenModel()} takes only text.`;
  if (!kind) return `${name} is not ${oneOf(taken)}.`;
  if (!taken.includes(kind)) return `${name} cannot be attached, since ${chosenModel()} takes no ${KINDS[kind].many}.`;
  if (!file.size) return `${name} is empty.`;
  const most = `No server takes more than ${format.bytes((MAX_BODY_BYTES * 3) / 4)} of files at once.`;
  if (bytesToSend(file) >= MAX_BODY_BYTES) return `${name} is too large, at ${format.bytes(file.size)}. ${most}`;
  const total = [file, ...attached].reduce((sum, one) => sum + bytesToSend(one), 0);
  return total >= MAX_BODY_BYTES ? `${name} does not fit beside the other attachments. ${most}` : "";
}

/** The attachments that the chosen model is known not to take, as `culprits`, and a `message`. Null if there are none. */
export function mismatch(attachments) {
  const culprits = attachments.filter(({ kind }) => mediaKinds()?.includes(kind) === false);
  if (!culprits.length) return null;
  const kinds = anyOf(culprits.map(({ kind }) => kind));
  return { culprits, message: `${chosenModel()} takes no ${kinds}, so it cannot be sent ${quoted(culprits)}.` };
}

/** The same, if the server's refusal is about one file. It numbers the different files of a kind in the order `sent`. */
export function blame(failure, sent) {
  const [, only, noun = only, number = 1, fault] = ABOUT_ONE.exec(failure.message) ?? [];
  const urls = new Set(sent.filter(({ kind }) => kind === SERVER_NOUNS[noun]).map(({ url }) => url));
  const culprits = sent.filter(({ kind, url }) => kind === SERVER_NOUNS[noun] && url === [...urls][number - 1]);
  return culprits.length ? { culprits, message: `${quoted(culprits.slice(0, 1))} ${fault}` } : null;
}

/** Which limit a request with attachments went over, given a failure that says it was too long. */
export function excess({ status, original }) {
  const [, count, noun, most] = /^A prompt has (\d+) (\w+); the most is (\d+)/.exec(original) ?? [];
  if (count) return `This makes ${count} ${noun}, and the most is ${most}.`;
  if (status !== 413) return "With the attachments, this is too long for the model.";
  const [, limit] = /larger than (\d+) bytes/.exec(original) ?? []; // a proxy's refusal gives none
  const room = limit ? `, which has room for about ${format.bytes((limit * 3) / 4)} of files` : "";
  return `With the attachments, this is too large for the server${room}.`;
}
