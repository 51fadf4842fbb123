// The model picker, and the notice that says why there is nothing to pick.

import { get } from "./api.js";
import { byId, setText } from "./dom.js";
import { poll } from "./poll.js";
import { session } from "./session.js";

const [picker, notice] = ["model", "server-notice"].map(byId);
let listed;

/** Undefined while there is none, so that a request leaves it out and the server says what is wrong. */
export const chosenModel = () => picker.value || undefined;

export function startModels() {
  session.addEventListener("locked", () => setText(notice, ""));
  poll(look);
}

async function look() {
  try {
    const { data: cards } = await get("v1/models");
    const generating = cards.filter((card) => card.task === "generate");
    list(generating);
    if (generating.length) setText(notice, "");
    else if (cards.length) setText(notice, "No model here generates text, so chat and decisions have none to ask.");
    else setText(notice, "Waiting for a model to load.");
    return generating.length ? 3000 : 1000;
  } catch (error) {
    setText(notice, error.status === 401 ? "" : `${error.message} Trying again.`);
    return 1000;
  }
}

function list(cards) {
  const chosen = chosenModel();
  const options = cards.map(({ id, parent }) => [parent ? `${id} (adapter of ${parent})` : id, id]);
  // A conversation must not pass to another model unasked.
  if (chosen && !cards.some(({ id }) => id === chosen)) options.push([`${chosen} (not served now)`, chosen]);
  if (!options.length || JSON.stringify(options) === listed) return; // replacing them would close an open picker
  listed = JSON.stringify(options);
  picker.replaceChildren(...options.map(([text, id]) => new Option(text, id, false, id === chosen)));
  picker.disabled = false;
}
