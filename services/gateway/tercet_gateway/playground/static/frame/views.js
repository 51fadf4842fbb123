// Chat, decisions or the fleet, by the URL's fragment. On a wide screen the fleet stands beside either of the others.

const links = [...document.querySelectorAll("nav a")];
const narrow = matchMedia("(width < 52rem)"); // as in frame.css

export function startViews() {
  addEventListener("hashchange", show);
  narrow.addEventListener("change", show);
  show();
}

function show() {
  const offered = links.filter((link) => narrow.matches || link.hash !== "#fleet");
  const current = offered.find((link) => link.hash === location.hash) ?? offered[0];
  document.body.dataset.view = current.hash.slice(1);
  for (const link of links) link.setAttribute("aria-current", link === current ? "page" : "false");
}
