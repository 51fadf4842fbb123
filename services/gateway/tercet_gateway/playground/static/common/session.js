// The API key of this tab. Its events:
//   locked     the server wants another key
//   changed    the key is set, to any value
//   replaced   another key takes the place of one that the server has refused
//   forgotten  the user has left, and nothing of theirs may stay

import { load, save } from "./storage.js";

class Session extends EventTarget {
  key = load("key");
  locked = false;

  use(key) {
    if (this.key && key !== this.key) this.dispatchEvent(new Event(key ? "replaced" : "forgotten"));
    this.key = key;
    this.locked = false;
    save("key", key);
    this.dispatchEvent(new Event("changed"));
  }

  forget() {
    this.use("");
  }

  refused(key) {
    if (key !== this.key || this.locked) return; // it was sent before the user gave another
    this.locked = true;
    this.dispatchEvent(new Event("locked"));
  }
}

export const session = new Session();
