// The conversation, and the box that adds to it.

import { stream } from "./api.js";
import { announce, byId } from "./dom.js";
import { follow } from "./follow.js";
import { chosenModel } from "./models.js";
import { session } from "./session.js";
import { sampling, settingsAreValid, systemMessages } from "./settings.js";
import { Turn } from "./turn.js";

const [composer, input, button, error, list] = ["composer", "message", "send", "chat-error", "turns"].map(byId);
let turns = [];
let answering = null; // the AbortController of the request in progress
let toBottom;

export function startChat() {
  toBottom = follow(byId("transcript"), list);
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (answering) answering.abort();
    else send();
  });
  input.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it, and marks that key only by its code.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    if (!answering) send();
  });
  session.addEventListener("changed", () => (error.textContent = ""));
  byId("new-chat").addEventListener("click", startAgain);
}

function startAgain() {
  answering?.abort();
  turns = [];
  list.replaceChildren();
  error.textContent = "";
  input.focus();
}

async function send() {
  if (!input.value.trim() || !settingsAreValid()) return;
  const turn = new Turn(input.value, chosenModel());
  const body = {
    model: chosenModel(),
    messages: [...systemMessages(), ...turns.flatMap((past) => past.messages), { role: "user", content: turn.prompt }],
    // A count in every chunk gives a true rate while the answer runs, and after Stop.
    stream_options: { include_usage: true, continuous_usage_stats: true },
    ...sampling(),
  };
  input.value = error.textContent = "";
  turns.push(turn);
  list.append(turn.element);
  toBottom();

  const outcome = await receive(turn, body);
  if (!turns.includes(turn)) return; // a new chat has begun
  if (!turn.begun) return takeBack(turn, outcome.error);
  const note = turn.end(outcome);
  announce(outcome.stopped ? note : `${turn.answer} ${note}`);
}

async function receive(turn, body) {
  answering = new AbortController();
  button.textContent = "Stop";
  try {
    for await (const chunks of stream("v1/chat/completions", body, answering.signal)) turn.add(chunks);
    return {};
  } catch (failure) {
    return answering.signal.aborted ? { stopped: true } : { error: failure.message };
  } finally {
    answering.abort(); // if the fault was here, the server is still generating
    answering = null;
    button.textContent = "Send";
  }
}

/** A message that got no answer goes back into the box, ahead of whatever has been typed since. */
function takeBack(turn, reason = "") {
  turns.pop();
  turn.element.remove();
  input.value = [turn.prompt, input.value].filter(Boolean).join("\n");
  error.textContent = reason;
}
