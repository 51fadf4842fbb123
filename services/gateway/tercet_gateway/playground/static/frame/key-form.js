// Asks for a key when the server wants one, and keeps it only once the server has accepted it.

import { get } from "../common/api.js";
import { byId } from "../common/dom.js";
import { session } from "../common/session.js";

const [form, input, error, forget] = ["key-form", "key", "key-error", "forget-key"].map(byId);
let focusedBefore;

export function startKeyForm() {
  session.addEventListener("locked", ask);
  session.addEventListener("changed", show);
  form.addEventListener("submit", tryKey);
  form.addEventListener("input", () => (error.textContent = ""));
  forget.addEventListener("click", () => {
    forget.blur(); // so that the key's field may take the focus
    session.forget();
  });
  show();
}

function show() {
  form.hidden = !session.locked;
  forget.hidden = !session.key;
}

function ask() {
  show();
  error.textContent = session.key && "The server no longer accepts the key that you gave.";
  focusedBefore = document.activeElement;
  if (focusedBefore === document.body) input.focus(); // or the rest of what the user is typing would land here
}

async function tryKey(event) {
  event.preventDefault();
  const key = input.value.trim();
  error.textContent = "";
  try {
    if (/[^ -~]/.test(key)) {
      throw new Error("A key can hold only plain ASCII. Look for a curly quote or an invisible character in this one.");
    }
    await get("v1/models", key);
  } catch (failure) {
    error.textContent = failure.message;
    if (form.contains(document.activeElement)) input.select();
    return;
  }
  if (form.contains(document.activeElement)) focusedBefore?.focus();
  form.reset();
  session.use(key);
}
