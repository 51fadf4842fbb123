// A double click, a double tap or a key held down presses once. By the second press another button may be in its place.

const DOUBLE_TAP = { ms: 350, px: 24 };

let tap = null; // the latest pointerdown, if it was a finger's
let isSecondTap = false; // Safari counts a mouse's clicks, but not taps

export function startButtons() {
  addEventListener("pointerdown", (event) => {
    const near = tap && Math.hypot(event.clientX - tap.clientX, event.clientY - tap.clientY) < DOUBLE_TAP.px;
    isSecondTap = near && event.timeStamp - tap.timeStamp < DOUBLE_TAP.ms;
    tap = event.pointerType === "touch" ? event : null;
  });
  // A click that a key makes has a `detail` of 0.
  addEventListener("click", (event) => event.detail > (isSecondTap ? 0 : 1) && ignoreOnButton(event), { capture: true });
  addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && ignoreOnButton(event));
}

function ignoreOnButton(event) {
  if (!event.target.closest?.("button")) return;
  event.preventDefault();
  event.stopPropagation();
}
