// The attachments of a form that are not sent yet, and the button that adds to them. A change is an "input" event of the form.

import { announce, copyOf, setChildren, setText } from "../common/dom.js";
import { session } from "../common/session.js";
import { load, save } from "../common/storage.js";
import { mediaKinds, whenModelChanges } from "../frame/models.js";
import { Attachment } from "./attachment.js";
import { onFiles } from "./intake.js";
import { oneOf, patterns } from "./kinds.js";
import { previewOf } from "./preview.js";
import { mismatch, quoted, refusalOf } from "./refusals.js";

export class Tray {
  #parts = copyOf("tray");
  #previews = new Map(); // by attachment, in order
  #refusals = [];
  #button;
  #field;
  #stored;

  element = this.#parts.root;

  /** `field` is the text that the attachments go with. */
  constructor(button, field) {
    const { chooser, lost } = this.#parts;
    this.#button = button;
    this.#field = field;
    // The files would not fit in storage. Their names do, so that a reload can say what it lost.
    this.#stored = `${field.id}-attachments`;
    lost.textContent = load(this.#stored) && `The reload did not keep ${load(this.#stored)}. Attach again what you still need.`;

    button.addEventListener("click", () => chooser.click());
    chooser.addEventListener("input", (event) => event.stopPropagation()); // a file that is refused changes nothing
    chooser.addEventListener("change", () => {
      this.#add([...chooser.files]);
      chooser.value = ""; // or the same file could not be chosen again
    });
    onFiles(field.closest("section"), (files) => this.#add(files));
    field.addEventListener("input", () => this.#refuse([]));
    whenModelChanges(() => this.#refuse([]));
    session.addEventListener("forgotten", () => this.set([]));
    this.#show();
  }

  get attachments() {
    return [...this.#previews.keys()];
  }

  set(attachments) {
    const preview = (one) => this.#previews.get(one) ?? previewOf(one, () => this.#remove(one));
    this.#previews = new Map(attachments.map((one) => [one, preview(one)]));
    setChildren(this.#parts.list, [...this.#previews.values()]);
    this.#forgetLost();
    this.#refuse([]);
    this.element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  /** Whether all can be sent to the chosen model now. If some are still being read, calls `retry` once they are. */
  check(retry) {
    const unread = this.attachments.filter(({ url }) => !url);
    if (unread.length) {
      Promise.all(unread.map(({ read }) => read)).then((read) => read.every(Boolean) && retry());
      return false;
    }
    this.#refuse([]);
    const obstacle = this.#parts.refusal.textContent;
    if (!obstacle) {
      this.#forgetLost();
      return true;
    }
    announce(obstacle); // it is on the page already, so nothing else would say it
    this.#parts.refusal.scrollIntoView({ block: "nearest" });
    return false;
  }

  #add(files) {
    const [added, refusals] = [[], []];
    for (const file of files) {
      const refusal = refusalOf(file, [...this.attachments, ...added]);
      if (refusal) refusals.push(refusal);
      else added.push(new Attachment(file));
    }
    if (added.length) {
      this.set([...this.attachments, ...added]);
      announce(`Attached ${quoted(added)}.`);
    }
    for (const one of added) one.read.then((read) => read || this.#dropUnreadable(one));
    this.#refuse(refusals);
    (refusals.length ? this.#parts.refusal : this.#previews.get(added.at(-1)))?.scrollIntoView({ block: "nearest" });
  }

  #dropUnreadable(attachment) {
    if (!this.#previews.has(attachment)) return;
    const refusals = [...this.#refusals, `${quoted([attachment])} could not be read.`];
    this.set(this.attachments.filter((one) => one !== attachment));
    this.#refuse(refusals);
  }

  #remove(attachment) {
    this.set(this.attachments.filter((one) => one !== attachment));
    announce(`Removed ${quoted([attachment])}.`);
    (this.#button.hidden ? this.#field : this.#button).focus();
  }

  #forgetLost() {
    this.#parts.lost.textContent = "";
    save(this.#stored, quoted(this.attachments));
  }

  #refuse(refusals) {
    this.#refusals = refusals;
    this.#show();
  }

  #show() {
    const kinds = mediaKinds() ?? [];
    this.#button.hidden = !kinds.length;
    this.#button.title = `Attach ${oneOf(kinds)}`;
    this.#parts.chooser.accept = patterns(kinds);
    const unfit = mismatch(this.attachments);
    const advice = unfit ? [`${unfit.message} Remove ${unfit.culprits.length > 1 ? "them" : "it"}, or choose another model.`] : [];
    setText(this.#parts.refusal, [...this.#refusals, ...advice].join("\n"));
  }
}
