// A file that goes with a message. It is read once, so that later turns send the same bytes whatever becomes of the file.

import { kindOf } from "./kinds.js";

// An attachment passes between the box, its turn and Undo, so no one of them knows when it is shown no more.
const previewUrls = new FinalizationRegistry((url) => URL.revokeObjectURL(url));

/** What a file adds to a request, in base64. */
export const bytesToSend = ({ size }) => 4 * Math.ceil(size / 3);

export class Attachment {
  url = null; // a data URL, once the file has been read

  constructor(file) {
    this.name = file.name;
    this.size = file.size;
    this.kind = kindOf(file);
    this.previewUrl = URL.createObjectURL(file);
    previewUrls.register(this, this.previewUrl);
    /** Gives whether the file could be read. */
    this.read = new Promise((resolve) => {
      const reader = new FileReader();
      reader.addEventListener("loadend", () => resolve(Boolean((this.url = reader.result))));
      reader.readAsDataURL(file.slice()); // with no type: the server goes by the bytes, and counts equal files as one
    });
  }

  /** As a chat message holds it. */
  get part() {
    const type = `${this.kind}_url`;
    return { type, [type]: { url: this.url } };
  }
}
