// Keeps a scroller at the bottom as its content grows, until the user scrolls up.

const SLACK_PX = 4;

/** Returns a function that goes to the bottom and follows again. */
export function follow(scroller, content) {
  let following = true;
  let lastTop = 0;

  // Content may have grown since the last scroll, so only a move upwards shows that the user has left.
  function notice() {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (!clientHeight) return; // another view is showing
    if (scrollHeight - clientHeight - scrollTop <= SLACK_PX) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  }

  function toBottom() {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
    following = true;
  }

  const sizes = new ResizeObserver(() => following && toBottom());
  sizes.observe(scroller);
  sizes.observe(content);
  scroller.addEventListener("scroll", notice, { passive: true });
  return toBottom;
}
