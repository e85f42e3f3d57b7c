// Builds elements. A string always becomes a text node, so nothing is ever parsed as HTML.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** Returns an element with these properties and children. Null and false children are skipped. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) {
    if (child !== null && child !== false) node.append(child);
  }
  return node;
}

/** Returns an SVG element with these attributes and children. */
export function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Returns one of the icons that index.html defines. */
export function icon(name) {
  return svgElement("svg", { class: "icon" }, svgElement("use", { href: `#icon-${name}` }));
}

/**
 * Makes `parent` show `wanted`, and keeps each old node that has the same tag. Focus, selection
 * and scrolling thus survive an update. A node that is kept also keeps its old event handlers.
 */
export function patchChildren(parent, wanted) {
  const shown = [...parent.childNodes];
  wanted.forEach((node, index) => {
    const old = shown[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text && node instanceof Text) patchText(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode()))
      patchChildren(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  shown.slice(wanted.length).forEach((old) => old.remove());
}

function patchText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}
