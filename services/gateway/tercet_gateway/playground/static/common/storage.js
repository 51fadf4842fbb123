// What this tab keeps across a reload. Where a browser blocks storage, or it is full, nothing is kept.

// Gateways behind one host, under different prefixes, have different keys and models.
const item = (name) => `tercet-${name}:${location.pathname}`;

/** Empty if nothing is kept under that name. */
export const load = (name) => withStorage((storage) => storage.getItem(item(name))) ?? "";

/** Empty text removes what was kept. */
export function save(name, text) {
  withStorage((storage) => {
    storage.removeItem(item(name)); // first, so that text which does not fit leaves no older version
    if (text) storage.setItem(item(name), text);
  });
}

/** Fills a field from storage, and saves it as it is edited. Returns a function that sets its text. */
export function keepField(field) {
  const name = field.name || field.id;
  field.value = load(name);
  field.addEventListener("input", () => save(name, field.value));
  return (text) => {
    field.value = text;
    field.dispatchEvent(new Event("input", { bubbles: true }));
  };
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
