// Shows one message.
//
// A message is `{role, content}`, and the user's may have `images`, as data URLs. A reply also has
// `model` and `reasoning`, and may have `tokens`, `speed`, `finish`, `error` and `isRefusal`.

import { copyButton } from "./clipboard.js";
import { element, icon, patchChildren } from "./dom.js";
import { rounded } from "./format.js";
import { renderMarkdown } from "./markdown.js";

const FINISH_NOTES = { stopped: "stopped", length: "cut off at the token limit" };

export function userMessage({ content, images = [] }) {
  const pictures = images.map((src) => element("img", { src, alt: "Attached image" }));
  return element("article", { className: "message user", ariaLabel: "You" }, pictures, content);
}

/** Returns the `node` that shows a reply, and `update(isStreaming)` for when the reply changes. */
export function replyView(reply, onRegenerate) {
  const summary = element("summary");
  const reasoning = element("div", { className: "markdown" });
  const fold = element("details", { className: "reasoning" }, summary, reasoning);
  const answer = element("div", { className: "markdown answer" });
  const error = element("p", { className: "error" });
  const facts = element("span", { className: "facts" });
  const copy = copyButton("Copy reply", () => reply.content);
  const regenerate = element(
    "button",
    { className: "quiet regenerate", onclick: onRegenerate },
    icon("again"),
    "Regenerate",
  );
  const footer = element("footer", {}, copy, regenerate, facts);
  const properties = { className: "message reply", ariaLabel: "Reply" };
  const node = element("article", properties, fold, answer, error, footer);

  // Reasoning can be very long, so it is rendered only while it is unfolded.
  function showReasoning() {
    if (fold.open) patchChildren(reasoning, renderMarkdown(reply.reasoning));
  }
  fold.ontoggle = showReasoning;

  function update(isStreaming) {
    node.ariaBusy = String(isStreaming);
    fold.hidden = !reply.reasoning?.trim();
    patchChildren(summary, [new Text(isStreaming && !reply.content ? "Thinking…" : "Reasoning")]);
    showReasoning();
    patchChildren(answer, renderMarkdown(reply.content));
    error.hidden = !reply.error;
    error.textContent = reply.error;
    copy.hidden = !reply.content;
    footer.hidden = isStreaming;
    facts.textContent = factsOf(reply);
  }
  return { node, update };
}

function factsOf({ model, tokens, speed, finish }) {
  const count = tokens && `${rounded(tokens)} ${tokens === 1 ? "token" : "tokens"}`;
  const facts = [model, count, speed && `${rounded(speed)} tokens/s`, FINISH_NOTES[finish]];
  return facts.filter(Boolean).join(" · ");
}
