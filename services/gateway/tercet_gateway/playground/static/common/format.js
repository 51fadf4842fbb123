// Numbers as the page writes and reads them.

export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (share) => `${number(100 * share, 1)}%`;

export const rate = (perSecond) => number(perSecond, perSecond > 0 && perSecond < 100 ? 1 : 0);

export const duration = (ms) => (ms < 999.5 ? `${number(ms)}\u00a0ms` : `${number(ms / 1000, 1)}\u00a0s`);

export function bytes(size) {
  if (size < 1024) return count(Math.floor(size), "byte");
  return size < 2 ** 20 ? `${number(size / 1024)}\u00a0KiB` : `${number(size / 2 ** 20, 1)}\u00a0MiB`;
}

/** With a point or a comma before the fraction. NaN for anything else. */
export function parse(text) {
  const plain = text.normalize("NFKC").trim().replace(",", ".");
  return /^[+-]?(\d+\.?\d*|\.\d+)$/.test(plain) ? Number(plain) : NaN;
}
