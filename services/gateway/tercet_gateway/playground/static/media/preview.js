// An attachment on the page: its name, under a thumbnail or a player if this browser can show the format.

import { copyOf } from "../common/dom.js";
import * as format from "../common/format.js";
import { KINDS } from "./kinds.js";

/** Without `onRemove` it has no button. */
export function previewOf({ name, size, kind, previewUrl }, onRemove) {
  const parts = copyOf("attachment");
  const shown = parts[kind];
  for (const other of Object.keys(KINDS)) if (other !== kind) parts[other].remove();
  parts.fileName.textContent = parts.fileName.title = name;
  parts.size.textContent = format.bytes(size);

  function fallBack() {
    shown.remove();
    parts.size.textContent = `${format.bytes(size)}, no preview`;
  }
  shown.addEventListener("error", fallBack);
  // A browser that knows only a video's sound plays that, and reports no error.
  shown.addEventListener("loadedmetadata", () => shown.videoWidth === 0 && fallBack());
  shown.setAttribute(kind === "image" ? "alt" : "aria-label", name);
  shown.src = previewUrl;

  if (onRemove) {
    parts.detach.setAttribute("aria-label", `Remove ${name}`);
    parts.detach.addEventListener("click", onRemove);
  } else parts.detach.remove();
  return parts.root;
}
