// Renders the blocks of Markdown that models write, as DOM nodes.
//
// Each reader takes the lines, the index of the next one, and the depth of nesting. If its kind of
// block starts there, it returns `[node, index after the block]`. A block that the text ends in the
// middle of is shown as far as it goes, since a reply is rendered while it streams.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { renderInline } from "./markdown-inline.js";

/** How deep quotes and lists may nest. What is deeper stays text. */
const MAX_DEPTH = 16;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const TABLE_DIVIDER = /^:?-+:?$/;

const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable, readParagraph];

/** Returns the elements that show `text`. */
export function renderMarkdown(text) {
  return readBlocks(text.split(/\r?\n/), 0);
}

function readBlocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const blocks = [];
  for (let next = skipWhile(lines, 0, isBlank); next < lines.length;) {
    const [block, end] = readBlock(lines, next, depth);
    blocks.push(block);
    next = skipWhile(lines, end, isBlank);
  }
  return blocks;
}

function readBlock(lines, start, depth) {
  for (const read of READERS) {
    const result = read(lines, start, depth);
    if (result) return result;
  }
}

function readCode(lines, start) {
  const match = FENCE.exec(lines[start]);
  if (!match) return null;
  const [, indent, fence, language] = match;
  const closer = new RegExp(`^ {0,${indent.length + 3}}${fence}+\\s*$`);
  const end = skipWhile(lines, start + 1, (line) => !closer.test(line));
  const code = lines.slice(start + 1, end).map((line) => unindent(line, indent.length));
  const shownCode = (button) => button.closest("figure").querySelector("pre").textContent;
  const block = element(
    "figure",
    { className: "code" },
    element("figcaption", {}, element("span", {}, language), copyButton("Copy code", shownCode)),
    element("pre", {}, element("code", {}, code.join("\n"))),
  );
  return [block, end + 1];
}

function readHeading(lines, start) {
  const match = HEADING.exec(lines[start]);
  return match && [element(`h${match[1].length}`, {}, renderInline(match[2])), start + 1];
}

function readRule(lines, start) {
  return RULE.test(lines[start]) ? [element("hr"), start + 1] : null;
}

function readQuote(lines, start, depth) {
  const end = skipWhile(lines, start, (line) => QUOTE.test(line));
  if (end === start) return null;
  const quoted = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, readBlocks(quoted, depth + 1)), end];
}

function readList(lines, start, depth) {
  const first = ITEM.exec(lines[start]);
  if (!first) return null;
  const isOrdered = Boolean(first[2]);
  const list = isOrdered ? element("ol", { start: Number(first[2]) }) : element("ul");
  let next = start;
  while (next < lines.length && !RULE.test(lines[next])) {
    const match = ITEM.exec(lines[next]);
    if (!match || Boolean(match[2]) !== isOrdered) break;
    const [marker, indent] = match;
    // Models often indent less than the marker is wide, so two spaces are enough.
    const isInside = (line) => isBlank(line) || indentOf(line) >= indent.length + 2;
    const end = skipWhile(lines, next + 1, isInside);
    const rest = lines.slice(next + 1, end).map((line) => unindent(line, marker.length));
    const content = readBlocks([lines[next].slice(marker.length), ...rest], depth + 1);
    list.append(element("li", {}, content));
    next = end;
  }
  return [list, next];
}

function readTable(lines, start) {
  if (!startsTable(lines, start)) return null;
  const alignments = cellsOf(lines[start + 1]).map(alignmentOf);
  const row = (line, tag) => {
    const cell = (text, column) =>
      element(tag, { className: alignments[column] ?? "" }, renderInline(text));
    return element("tr", {}, cellsOf(line).map(cell));
  };
  const end = skipWhile(lines, start + 2, (line) => line.includes("|"));
  const head = element("thead", {}, row(lines[start], "th"));
  const body = element(
    "tbody",
    {},
    lines.slice(start + 2, end).map((line) => row(line, "td")),
  );
  return [element("div", { className: "table" }, element("table", {}, head, body)), end];
}

function startsTable(lines, start) {
  const [header, divider] = lines.slice(start, start + 2);
  if (!header.includes("|") || !divider?.includes("|")) return false;
  return cellsOf(divider).every((cell) => TABLE_DIVIDER.test(cell));
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignmentOf(divider) {
  if (!divider.endsWith(":")) return "";
  return divider.startsWith(":") ? "center" : "right";
}

function readParagraph(lines, start) {
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((x) => x.test(line));
  const goesOn = (line, index) =>
    !isBlank(line) && !startsBlock(line) && !startsTable(lines, index);
  const end = skipWhile(lines, start + 1, goesOn);
  const text = lines.slice(start, end).map((line) => line.trim());
  return [element("p", {}, renderInline(text.join("\n"))), end];
}

/** Returns the index of the first line from `start` on that fails `test`, or of the end. */
function skipWhile(lines, start, test) {
  let index = start;
  while (index < lines.length && test(lines[index], index)) index += 1;
  return index;
}

function isBlank(line) {
  return line.trim() === "";
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;
}

/** Removes up to `width` spaces from the start of a line, or else one tab. */
function unindent(line, width) {
  return width === 0 ? line : line.replace(new RegExp(`^(?: {1,${width}}|\t)`), "");
}
