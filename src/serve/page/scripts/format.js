// Numbers as the page shows them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), UNITS.length - 1);
  return `${rounded(count / 1024 ** power)} ${UNITS[power]}`;
}

/** Rounds to one decimal below 100, and to a whole number from there on. */
export function rounded(number) {
  return number.toLocaleString("en", { maximumFractionDigits: number < 100 ? 1 : 0 });
}

export function percent(part, whole) {
  return `${whole > 0 ? Math.round((100 * part) / whole) : 0}%`;
}
