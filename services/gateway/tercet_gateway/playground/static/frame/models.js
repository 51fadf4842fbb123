// The model picker, and the notice that says why no model can answer.

import { byId, setText } from "../common/dom.js";
import { poll } from "../common/poll.js";
import { session } from "../common/session.js";
import { load, save } from "../common/storage.js";

const [picker, notice] = ["model", "server-notice"].map(byId);
const readyListeners = [];
const modelListeners = [];
let served = []; // the cards of every task
let listed;
let described; // the chosen model and its media, as the listeners last heard

/** Undefined while there is none, so that a request leaves it out and the server says what is wrong. */
export const chosenModel = () => picker.value || undefined;

/** Of the chosen model, in tokens. */
export function contextLength() {
  const card = cardOf(chosenModel());
  return (cardOf(card?.parent) ?? card)?.max_model_len ?? Infinity;
}

/** The kinds of media that the chosen model takes. Null while that is not known. */
export function mediaKinds() {
  const card = cardOf(chosenModel());
  return card?.media?.length || card?.ready ? (card.media ?? []) : null;
}

/** Calls `listener` whenever another model is chosen, or the chosen one's kinds of media change. */
export const whenModelChanges = (listener) => modelListeners.push(listener);

/** Calls `listener` whenever a model can answer again after none could. */
export const whenReadyAgain = (listener) => readyListeners.push(listener);

export function startModels() {
  picker.addEventListener("change", () => {
    save("model", picker.value);
    showNotice(trouble());
    tellOfChange();
  });
  session.addEventListener("locked", () => {
    setText(notice, "");
    if (!chosenModel()) showNone("Needs a key");
  });
  session.addEventListener("forgotten", () => {
    save("model", "");
    showNone("Loading…");
  });
  poll("v1/models", show, fail);
}

const cardOf = (name) => served.find(({ id }) => id === name);

function show({ data }) {
  served = data;
  list(served.filter((card) => card.task === "generate"));
  showNotice(trouble());
  tellOfChange();
  return notice.textContent ? 1000 : 3000;
}

function fail(error) {
  setText(notice, error.status === 401 ? "" : `${error.message} Trying again.`);
  return 1000;
}

function trouble() {
  const chosen = chosenModel();
  const card = cardOf(chosen);
  if (card) return card.ready === false ? `${chosen} is starting, or waiting for a worker.` : "";
  if (!served.length) return "The server is starting, and waits for its model to load.";
  if (chosen) return `${chosen} is not served now. Choose another model.`;
  return "Chat and decisions need a model that can chat, and none has started.";
}

function showNotice(text) {
  if (notice.textContent && !text) for (const listener of readyListeners) listener();
  setText(notice, text);
}

function tellOfChange() {
  const description = JSON.stringify([chosenModel(), mediaKinds()]);
  if (description === described) return;
  described = description;
  for (const listener of modelListeners) listener();
}

function list(cards) {
  const chosen = chosenModel();
  const options = cards.map(({ id, parent }) => [parent ? `${id} (adapter of ${parent})` : id, id]);
  // A conversation must not pass to another model unasked.
  if (chosen && !cards.some(({ id }) => id === chosen)) options.push([`${chosen} (not served now)`, chosen]);
  if (!options.length) return showNone(served.length ? "None for chat" : "Starting…");
  if (JSON.stringify(options) === listed) return; // replacing them would close an open picker
  listed = JSON.stringify(options);
  const wanted = chosen ?? load("model");
  picker.replaceChildren(...options.map(([text, id]) => new Option(text, id, false, id === wanted)));
  picker.disabled = false;
}

function showNone(reason) {
  listed = null;
  picker.replaceChildren(new Option(reason, ""));
  picker.disabled = true;
  tellOfChange();
}
