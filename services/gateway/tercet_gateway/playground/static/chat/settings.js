// The sampling fields and the system prompt: a column on a wide screen, and folded away on a narrow one.

import { byId } from "../common/dom.js";
import * as format from "../common/format.js";
import { session } from "../common/session.js";
import { keepField } from "../common/storage.js";

// They are text fields, since a browser's number field drops a comma, or other keys, without a word.
const RANGES = {
  temperature: { least: 0, most: 2 },
  top_p: { least: 0, most: 1 },
  max_tokens: { least: 1, most: 2 ** 31 - 1, whole: true },
  seed: { least: 0, most: Number.MAX_SAFE_INTEGER, whole: true },
};

const [panel, form, system] = ["settings", "sampling", "system"].map(byId);
const numbers = Object.keys(RANGES).map((name) => form.elements[name]);
const wide = matchMedia("(width >= 72rem)"); // as in chat.css

export function startSettings() {
  const fit = () => (panel.open = wide.matches);
  wide.addEventListener("change", fit);
  fit();
  const setters = [...numbers, system].map(keepField);
  session.addEventListener("forgotten", () => setters.forEach((set) => set("")));
  form.addEventListener("input", review);
  form.addEventListener("invalid", () => (panel.open = true), { capture: true });
  review();
}

/** Shows the user the first field that is wrong, if one is. */
export const settingsAreValid = () => form.reportValidity();

/** Blank fields are left out, so that the model's defaults apply. */
export function sampling() {
  const given = numbers.filter(({ value }) => value.trim());
  return Object.fromEntries(given.map(({ name, value }) => [name, format.parse(value)]));
}

export const systemMessages = () => (system.value.trim() ? [{ role: "system", content: system.value }] : []);

function review() {
  for (const field of numbers) field.setCustomValidity(field.value.trim() && complaint(field.value, RANGES[field.name]));
}

function complaint(text, { least, most, whole }) {
  const value = format.parse(text);
  // "1,000" and "1.000" are each a thousand to some, and one to others.
  if (value >= least && value <= most && !(whole && /[.,]/.test(text.normalize("NFKC")))) return "";
  return `Give a ${whole ? "whole number, in digits alone," : "number"} from ${least} to ${most}.`;
}
