// The conversation, and the box that adds to it.

import { stream } from "../common/api.js";
import { announce, byId } from "../common/dom.js";
import { session } from "../common/session.js";
import { keepField } from "../common/storage.js";
import { Undo } from "../common/undo.js";
import { chosenModel, contextLength, whenModelChanges, whenReadyAgain } from "../frame/models.js";
import { Tray } from "../media/tray.js";
import { follow } from "./follow.js";
import { sampling, settingsAreValid, systemMessages } from "./settings.js";
import { troubleFrom, troubleWithModel } from "./trouble.js";
import { Turn } from "./turn.js";

const FORGOTTEN = Symbol("the reason to abort when the key is forgotten");

const [composer, input, transcript, list] = ["composer", "message", "transcript", "turns"].map(byId);
const [sendButton, stopButton, makeRoom, leaveOut, error] = ["send", "stop", "make-room", "leave-out", "chat-error"].map(byId);
const setDraft = keepField(input);
const tray = new Tray(byId("chat-attach"), input);
const undo = new Undo(composer);
const toBottom = follow(transcript, list);
let turns = [];
let answering = null; // the AbortController of the request in progress
let failure = null; // the one that is showing

export function startChat() {
  composer.querySelector(".box").before(tray.element);
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  input.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it, and marks that key only by its code.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    if (!event.repeat) send();
  });
  stopButton.addEventListener("click", () => answering?.abort());
  makeRoom.addEventListener("click", leaveOutOldest);
  leaveOut.addEventListener("click", () => {
    for (const turn of failure.inTheWay) turn.leftOut = true;
    showFailure(null);
    input.focus();
  });
  byId("new-chat").addEventListener("click", () => {
    startAgain();
    input.focus();
  });
  for (const id of ["composer", "sampling", "model"]) byId(id).addEventListener("input", () => showFailure(null));
  whenModelChanges(() => (!failure || failure.inTheWay) && showFailure(troubleWithModel(included())));
  whenReadyAgain(() => failure?.temporary && showFailure(null));
  session.addEventListener("changed", () => showFailure(null));
  session.addEventListener("replaced", startAgain);
  session.addEventListener("forgotten", forget);
}

function startAgain() {
  const cleared = turns;
  answering?.abort();
  showTurns([]);
  if (!cleared.some((turn) => turn.begun)) return;
  undo.offer("The chat was cleared.", () => {
    showTurns(cleared);
    input.focus();
  });
}

function forget() {
  answering?.abort(FORGOTTEN);
  showTurns([]);
  setDraft("");
  undo.clear();
  announce("");
}

function showTurns(shown) {
  turns = shown;
  list.replaceChildren(...turns.map((turn) => turn.element));
  showFailure(null);
  toBottom();
}

/** Those that the model is sent. */
const included = () => turns.filter((turn) => !turn.leftOut);

/** Half at a time, so that the chat is not full again at the next message. */
function leaveOutOldest() {
  const all = included();
  for (const turn of all.slice(0, Math.ceil(all.length / 2))) turn.leftOut = true;
  input.focus();
  send();
}

async function send() {
  if (answering || !(input.value.trim() || tray.attachments.length) || !settingsAreValid() || !tray.check(send)) return;
  const obstacle = troubleWithModel(included());
  if (obstacle) return showFailure(obstacle);
  const turn = new Turn(input.value, tray.attachments, chosenModel(), contextLength());
  const body = {
    model: chosenModel(),
    messages: [...systemMessages(), ...included().flatMap((past) => past.messages), turn.question],
    // A count in every chunk gives a true rate while the answer runs, and after Stop.
    stream_options: { include_usage: true, continuous_usage_stats: true },
    ...sampling(),
  };
  const conversation = turns; // a new one may begin before the answer ends
  setDraft("");
  tray.set([]);
  undo.clear();
  conversation.push(turn);
  list.append(turn.element);
  toBottom();

  const { signal } = (answering = new AbortController());
  const outcome = await receive(turn, body);
  const note = turn.end(outcome);
  if (signal.reason === FORGOTTEN) return;
  if (!turn.begun) takeBack(conversation, outcome.failure);
  else if (conversation === turns) announce(outcome.stopped ? note : `${turn.answer} ${note}`);
}

async function receive(turn, body) {
  showAnswering(true);
  try {
    for await (const chunks of stream("v1/chat/completions", body, answering.signal)) turn.add(chunks);
    return {};
  } catch (failure) {
    return answering.signal.aborted ? { stopped: true } : { failure };
  } finally {
    answering.abort(); // if the fault was here, the server is still generating
    answering = null;
    showAnswering(false);
  }
}

/** Stop has a place of its own, so that a press which comes just after the answer's end sends nothing. */
function showAnswering(running) {
  if (document.activeElement === stopButton) transcript.focus({ preventScroll: true });
  stopButton.hidden = !running;
  sendButton.setAttribute("aria-disabled", running); // `disabled` would drop the focus
}

/** A message that got no answer goes back into the box, ahead of whatever has been typed since. */
function takeBack(conversation, reason = null) {
  const turn = conversation.pop();
  turn.element.remove();
  setDraft([turn.prompt, input.value].filter(Boolean).join("\n"));
  tray.set([...turn.attachments, ...tray.attachments]);
  showFailure(reason && troubleFrom(reason, turn.attachments, included()));
  // A message that is too long even alone must not cost the user the chat before it.
  if (reason?.tooLong && !included().length) for (const past of turns) past.leftOut = false;
}

function showFailure(shown) {
  failure = shown;
  error.textContent = failure?.message ?? "";
  makeRoom.hidden = !failure?.full;
  leaveOut.hidden = !failure?.inTheWay;
}
