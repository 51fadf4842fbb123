// The API key of this tab. It fires "locked" when the server wants another, and "changed" when there is one.

// Gateways behind one host, under different prefixes, have different keys.
const ITEM = `tercet-key:${location.pathname}`;

/** A browser that blocks storage throws. The key then lasts until the page is reloaded. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

class Session extends EventTarget {
  key = withStorage((storage) => storage.getItem(ITEM)) ?? "";
  locked = false;

  /** An empty key forgets the last. */
  use(key) {
    this.key = key;
    this.locked = false;
    withStorage((storage) => (key ? storage.setItem(ITEM, key) : storage.removeItem(ITEM)));
    this.dispatchEvent(new Event("changed"));
  }

  refused(key) {
    if (key !== this.key || this.locked) return; // it was sent before the user gave another
    this.locked = true;
    this.dispatchEvent(new Event("locked"));
  }
}

export const session = new Session();
