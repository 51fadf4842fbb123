// Markup lives in index.html. Scripts only copy its templates and fill them with text.

export const byId = (id) => document.getElementById(id);

/** A copy of a template: its element as `root`, and each element that has a `data-part` under that name. */
export function copyOf(template) {
  const root = document.importNode(byId(`${template}-template`).content.firstElementChild, true);
  const parts = [...root.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]);
  return { root, ...Object.fromEntries(parts) };
}

/** Writing the same text again would drop the user's selection, and make a live region repeat itself. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Moves no element that is in order already, for the same reasons. */
export function setChildren(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

export function fillBar(bar, share) {
  bar.style.setProperty("--share", share);
}

let clearing;

/** For screen readers alone. It is cleared later, so that they do not find it a second time on the page. */
export function announce(text) {
  byId("announcer").textContent = text;
  clearTimeout(clearing);
  clearing = setTimeout(() => byId("announcer").replaceChildren(), 5000);
}
