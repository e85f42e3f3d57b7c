// The monitor's charts.

import { element, svgElement } from "./dom.js";

/** Returns a large number with a caption. */
export function figure(value, caption) {
  return element("p", { className: "figure" }, element("strong", {}, value), caption);
}

/** Returns a chart with room for `slots` columns, and the last of `values` at its right. */
export function sparkline(values, slots) {
  const most = Math.max(...values, 1);
  const columns = values.map((value, index) => {
    const x = slots - values.length + index;
    const height = value / most;
    return svgElement("rect", { x, y: 1 - height, width: 0.75, height });
  });
  const frame = { viewBox: `0 0 ${slots} 1`, preserveAspectRatio: "none", "aria-hidden": true };
  return svgElement("svg", { class: "sparkline", ...frame }, ...columns);
}

/**
 * Returns a bar that `parts` fill out of `total`. Each part is `[name, amount]`. If there are
 * several, a legend gives their amounts as `format` writes them.
 */
export function meter({ title, summary = "", parts, total = sum(parts), format }) {
  const coloured = (node, index) => {
    node.style.setProperty("--series", `var(--series-${index + 1})`);
    return node;
  };
  const segments = parts.map(([, amount]) => {
    const segment = element("span");
    segment.style.width = `${total > 0 ? (100 * amount) / total : 0}%`;
    return segment;
  });
  const label = ([name, amount]) => element("span", {}, `${name} ${format(amount, total)}`);
  return element(
    "div",
    { className: "meter" },
    element(
      "div",
      { className: "caption" },
      element("span", {}, title),
      element("span", {}, summary),
    ),
    element("div", { className: "track" }, segments.map(coloured)),
    parts.length > 1 && element("div", { className: "legend" }, parts.map(label).map(coloured)),
  );
}

/** Returns the total amount of a meter's parts. */
export function sum(parts) {
  return parts.reduce((total, [, amount]) => total + amount, 0);
}
