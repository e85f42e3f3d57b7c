// Renders the Markdown within a block: code, links and emphasis. HTML in it stays text.

import { element } from "./dom.js";

const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
/** How many emphases may be open at once. Further markers stay text. */
const MAX_OPEN = 16;

const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`+)(?!`)(?<code>.+?)(?<!`)\k<ticks>(?!`)/,
    /(?<image>!?)\[(?<label>(?:[^[\]]|\[[^[\]]*\])*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))*)(?: "[^"]*")?\)/,
    /<(?<bracketed>(?:https?|mailto):[^\s<>]+)>/,
    // A bare URL leaves out the punctuation after it, and a parenthesis that it did not open.
    /\b(?<bare>https?:\/\/(?:[^\s<>()"`]|\([^\s<>()]*\))+(?<![.,:;!?'*_~\]]))/,
    /(?<marker>\*+|_+|~~)/,
    /\n|<br ?\/?>/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);

/** Returns the nodes and strings that show `text`. Within a link, there are no further links. */
export function renderInline(text, isInLink = false) {
  const nodes = [];
  const openers = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    if (match.index > end) nodes.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (match.groups.marker) addMarker(nodes, openers, match[0], text[match.index - 1], text[end]);
    else nodes.push(renderToken(match.groups, isInLink));
  }
  if (end < text.length) nodes.push(text.slice(end));
  return nodes;
}

function renderToken({ escaped, code, image, label, target, bracketed, bare }, isInLink) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code.replace(/^ (.+) $/s, "$1"));
  const url = target ?? bracketed ?? bare;
  if (url === undefined) return element("br");
  const content = label ? renderInline(label, true) : [url];
  // Loading an image would send its URL, and whatever the model put in it, to another server.
  if (image) content.unshift("Image: ");
  const href = isInLink ? null : safeUrl(url);
  if (href === null) return element("span", {}, content);
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}

/** Returns the URL as the browser reads it, or null unless it is absolute and of a safe protocol. */
function safeUrl(text) {
  try {
    const url = new URL(text);
    return SAFE_PROTOCOLS.includes(url.protocol) ? url.href : null;
  } catch {
    return null;
  }
}

/**
 * Handles a run of `*`, `_` or `~`, given the characters on either side. It closes what it can,
 * and the rest becomes text. `openers` has the indices in `nodes` of the runs that may yet close.
 */
function addMarker(nodes, openers, run, before = " ", after = " ") {
  // An underscore within a word, as in snake_case, is no marker.
  const isAttached = (character) => run[0] === "_" && /[\p{L}\p{N}]/u.test(character);
  const canClose = /\S/.test(before) && !isAttached(after);
  const canOpen = /\S/.test(after) && !isAttached(before);
  while (canClose && run) {
    // In `**a*b*c**`, the second run opens: between words, only a run of like length closes.
    const fits = (opener) => !canOpen || (opener.length + run.length) % 3 !== 0 || run.length === 3;
    const found = openers.findLastIndex(
      (index) => nodes[index][0] === run[0] && fits(nodes[index]),
    );
    if (found < 0) break;
    const index = openers[found];
    const used = Math.min(nodes[index].length, run.length, 2);
    const tag = run[0] === "~" ? "del" : used === 2 ? "strong" : "em";
    const content = nodes.splice(index + 1);
    nodes.push(element(tag, {}, content));
    nodes[index] = nodes[index].slice(used);
    run = run.slice(used);
    openers.length = nodes[index] ? found + 1 : found;
  }
  if (run && canOpen && run.length <= 3 && openers.length < MAX_OPEN) openers.push(nodes.length);
  if (run) nodes.push(run);
}
