// What the page says when a message cannot be sent, and the way on that it offers.

import { blame, excess, mismatch } from "../media/refusals.js";

const FULL = "This chat is full. Write a shorter message, leave out the oldest ones, or start a new chat.";

const attachmentsOf = (turns) => turns.flatMap((turn) => turn.attachments);

/** Null if the chosen model takes all that the `past` turns hold. `inTheWay` has the turns that it does not. */
export function troubleWithModel(past) {
  const unfit = mismatch(attachmentsOf(past));
  return unfit && fromThePast(unfit, past);
}

/** For a message with `own` attachments that failed. `full` says that leaving out the oldest turns may help. */
export function troubleFrom(failure, own, past) {
  const sent = [...attachmentsOf(past), ...own];
  const blamed = blame(failure, sent);
  if (blamed) return own.includes(blamed.culprits[0]) ? blamed : fromThePast(blamed, past);
  if (!failure.tooLong) return failure;
  const full = past.length > 0;
  if (!sent.length) return full ? { message: FULL, full } : failure;
  const ways = own.length ? ["attach fewer or smaller files"] : [];
  if (full) ways.push("leave out the oldest messages", "start a new chat");
  return { message: `${excess(failure)} You can ${new Intl.ListFormat("en", { type: "disjunction" }).format(ways)}.`, full };
}

function fromThePast({ culprits, message }, past) {
  const inTheWay = past.filter((turn) => turn.attachments.some((one) => culprits.includes(one)));
  const holding = `the earlier messages that hold ${culprits.length > 1 ? "these files" : "this file"}`;
  return { message: `${message} Leave out ${holding}, choose another model, or start a new chat.`, inTheWay };
}
