// The open conversation: shows it, sends what the user writes, and streams the replies.

import { streamChat } from "./api.js";
import { attachedImages, attachmentEvents, setAttachedImages } from "./attachments.js";
import { byId } from "./dom.js";
import { replyView, userMessage } from "./message.js";
import { chosenModel, loadModels } from "./models.js";
import * as storage from "./storage.js";

/** The least time between two renderings of a reply that streams. */
const RENDER_INTERVAL_MS = 50;
/** The transcript follows a reply while it is scrolled to within this of its end. */
const FOLLOW_PIXELS = 40;

const transcript = byId("transcript");
const prompt = byId("prompt");

/**
 * The `{conversation, controller, replaced}` of each reply under way, by the id of its conversation.
 * `replaced` is the reply that is being regenerated, if any.
 */
const streams = new Map();
let current = storage.newConversation();
let lastReplyView = null;

/** It has a "change" event when a conversation is opened, saved or deleted. */
export const chatEvents = new EventTarget();

export const currentId = () => current.id;

/** Shows a conversation, or a new one if there is none of that id. Replies under way go on. */
export function openConversation(id) {
  const saved = streams.get(id)?.conversation ?? storage.loadConversation(id);
  current = saved ?? storage.newConversation();
  showConversation();
  chatEvents.dispatchEvent(new Event("change"));
}

export function removeConversation(id) {
  streams.get(id)?.controller.abort();
  streams.delete(id);
  storage.deleteConversation(id);
  if (id === current.id) location.hash = "";
  chatEvents.dispatchEvent(new Event("change"));
}

export function stopReply() {
  streams.get(current.id)?.controller.abort();
}

/** Shows a problem above the message box, or hides the last one if `text` is empty. */
export function showNotice(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

function showConversation() {
  lastReplyView = null;
  const nodes = current.messages.map((message, index) => {
    if (message.role === "user") return userMessage(message);
    lastReplyView = replyView(message, regenerate);
    lastReplyView.update(streams.has(current.id) && index === current.messages.length - 1);
    return lastReplyView.node;
  });
  byId("messages").replaceChildren(...nodes);
  showControls();
  transcript.scrollTop = transcript.scrollHeight;
}

function showProgress() {
  const below = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight;
  lastReplyView?.update(streams.has(current.id));
  if (below < FOLLOW_PIXELS) transcript.scrollTop = transcript.scrollHeight;
}

let renderTimer = null;

function showProgressSoon() {
  renderTimer ??= setTimeout(() => {
    renderTimer = null;
    showProgress();
  }, RENDER_INTERVAL_MS);
}

const isEmpty = () => prompt.value.trim() === "" && attachedImages().length === 0;

function showControls() {
  const isStreaming = streams.has(current.id);
  byId("stop").hidden = !isStreaming;
  byId("send").hidden = isStreaming;
  byId("send").disabled = isEmpty();
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function save(conversation) {
  const isSaved = storage.saveConversation(conversation);
  showNotice(
    isSaved ? "" : "This conversation is not saved: the browser's storage is full or off.",
  );
  chatEvents.dispatchEvent(new Event("change"));
}

function send() {
  if (streams.has(current.id) || isEmpty()) return;
  const images = attachedImages().length > 0 ? attachedImages() : undefined;
  current.messages.push({ role: "user", content: prompt.value, images });
  prompt.value = "";
  setAttachedImages([]);
  history.replaceState(null, "", `#${current.id}`);
  generateReply(current);
}

function regenerate() {
  generateReply(current, current.messages.pop());
}

/** Returns a message as the server takes it, with any images before the text. */
function forServer({ role, content, images }) {
  if (!images) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

/** Adds a reply to a conversation. `replaced` stays in storage until a reply has taken its place. */
async function generateReply(conversation, replaced = null) {
  const messages = conversation.messages
    .filter(({ content, images }, index, all) => (content || images) && !all[index + 1]?.isRefusal)
    .map(forServer);
  // It counts as stopped until it ends, since the tab may be closed at any time.
  const reply = { role: "assistant", content: "", reasoning: "", finish: "stopped" };
  const controller = new AbortController();
  conversation.messages.push(reply);
  streams.set(conversation.id, { conversation, controller, replaced });
  if (replaced) showNotice("");
  else save(conversation);
  showConversation();
  focusPrompt();
  byId("announcement").textContent = "";
  let wasAnswered = true;
  try {
    if (!chosenModel()) await loadModels();
    reply.model = chosenModel();
    await readReply(reply, streamChat(reply.model, messages, controller.signal));
  } catch (error) {
    wasAnswered = error.status !== undefined;
    if (!controller.signal.aborted) {
      const isRefusal = error.status < 500;
      Object.assign(reply, { finish: "error", error: error.message, isRefusal });
    }
  }
  // The request may have shown that a model loads, that it does not, or that it cannot chat.
  if (wasAnswered) loadModels().catch(() => {});
  const wasRemoved = !streams.delete(conversation.id);
  if (!wasRemoved) endReply(conversation, reply, replaced);
}

/** Saves and shows the outcome of a request. A reply that is not kept leaves only its error. */
function endReply(conversation, reply, replaced) {
  const isShown = conversation === current;
  restoreIfBetter(conversation, replaced);
  if (isShown && reply.isRefusal && conversation.messages.at(-1) === reply) takeBackMessage();
  if (conversation.messages.length > 0) {
    save(conversation);
  } else {
    history.replaceState(null, "", location.pathname + location.search);
    storage.deleteConversation(conversation.id);
    chatEvents.dispatchEvent(new Event("change"));
  }
  if (!isShown) return;
  if (conversation.messages.at(-1) === reply) {
    showProgress();
    showControls();
  } else {
    showConversation();
    if (reply.error) showNotice(reply.error);
  }
  byId("announcement").textContent = reply.error ?? "The reply has ended.";
}

/** Puts `replaced` back if it has an answer, or at least reasoning, and the last reply has not. */
function restoreIfBetter({ messages }, replaced) {
  const worth = ({ content, reasoning }) => (content.trim() ? 2 : reasoning?.trim() ? 1 : 0);
  if (replaced && worth(replaced) > worth(messages.at(-1))) messages.splice(-1, 1, replaced);
}

/** Moves the last message back to the message box, before anything that was typed since. */
function takeBackMessage() {
  const [message] = current.messages.splice(-2);
  prompt.value = [message.content, prompt.value].filter(Boolean).join("\n\n");
  setAttachedImages([...(message.images ?? []), ...attachedImages()]);
}

/** Adds each chunk to `reply`, and measures the speed from its first text to its end. */
async function readReply(reply, chunks) {
  let started = null;
  for await (const { model, choices, usage } of chunks) {
    // The server may have been restarted with another model since the picker was filled.
    reply.model = model;
    for (const { delta, finish_reason } of choices) {
      reply.content += delta.content ?? "";
      reply.reasoning += delta.reasoning_content ?? "";
      reply.finish = finish_reason ?? reply.finish;
    }
    if (reply.content || reply.reasoning) started ??= performance.now();
    if (usage) {
      const seconds = started === null ? 0 : (performance.now() - started) / 1000;
      reply.tokens = usage.completion_tokens;
      // A shorter time says more about the network than about the model.
      if (seconds > 0.25) reply.speed = (reply.tokens - 1) / seconds;
    }
    showProgressSoon();
  }
}

/** A touch screen's keyboard has no Shift+Enter, and covers half of the page. */
const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

export function focusPrompt() {
  if (!isTouchScreen()) prompt.focus();
}

attachmentEvents.addEventListener("change", showControls);
attachmentEvents.addEventListener("error", ({ detail }) => showNotice(detail));
prompt.oninput = showControls;
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
  event.preventDefault();
  send();
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("stop").onclick = () => {
  stopReply();
  focusPrompt();
};
// Leaving the page breaks its connections, which should not be saved as errors.
addEventListener("pagehide", () => {
  for (const { conversation, controller, replaced } of streams.values()) {
    controller.abort();
    restoreIfBetter(conversation, replaced);
    storage.saveConversation(conversation);
  }
});
// Another tab has changed the storage. Sending from a stale copy would overwrite its messages.
addEventListener("storage", ({ key }) => {
  if (key?.endsWith(current.id) && !streams.has(current.id)) openConversation(current.id);
  else chatEvents.dispatchEvent(new Event("change"));
});
