// The sampling fields and the system prompt: a column on a wide screen, and folded away on a narrow one.

import { byId } from "./dom.js";

const [panel, form, system] = ["settings", "sampling", "system"].map(byId);
const wide = matchMedia("(width >= 72rem)"); // as in chat.css

export function startSettings() {
  const fit = () => (panel.open = wide.matches);
  wide.addEventListener("change", fit);
  fit();
  form.addEventListener("invalid", () => (panel.open = true), { capture: true });
}

/** Shows the user the first field that is wrong, if one is. */
export const settingsAreValid = () => form.reportValidity();

/** Blank fields are left out, so that the model's defaults apply. */
export function sampling() {
  const given = [...new FormData(form)].filter(([, value]) => value !== "");
  return Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
}

export const systemMessages = () => (system.value.trim() ? [{ role: "system", content: system.value }] : []);
