// The open conversation: shows it, sends what the user writes, and streams the replies.

import { streamChat } from "./api.js";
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

/** The `{conversation, controller}` of each reply under way, by the id of its conversation. */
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

function showControls() {
  const isStreaming = streams.has(current.id);
  byId("stop").hidden = !isStreaming;
  byId("send").hidden = isStreaming;
  byId("send").disabled = prompt.value.trim() === "";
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
  if (streams.has(current.id) || prompt.value.trim() === "") return;
  current.messages.push({ role: "user", content: prompt.value });
  prompt.value = "";
  history.replaceState(null, "", `#${current.id}`);
  generateReply(current);
}

function regenerate() {
  current.messages.pop();
  generateReply(current);
}

async function generateReply(conversation) {
  const messages = conversation.messages
    .filter(({ content }) => content !== "")
    .map(({ role, content }) => ({ role, content }));
  // It counts as stopped until it ends, since the tab may be closed at any time.
  const reply = { role: "assistant", content: "", reasoning: "", finish: "stopped" };
  const controller = new AbortController();
  conversation.messages.push(reply);
  streams.set(conversation.id, { conversation, controller });
  save(conversation);
  showConversation();
  focusPrompt();
  byId("announcement").textContent = "";
  try {
    if (!chosenModel()) await loadModels();
    reply.model = chosenModel();
    await readReply(reply, streamChat(reply.model, messages, controller.signal));
  } catch (error) {
    if (!controller.signal.aborted) Object.assign(reply, { finish: "error", error: error.message });
  }
  const wasRemoved = !streams.delete(conversation.id);
  if (wasRemoved) return;
  save(conversation);
  if (conversation !== current) return;
  showProgress();
  showControls();
  byId("announcement").textContent = reply.error ?? "The reply has ended.";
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
  for (const { conversation, controller } of streams.values()) {
    controller.abort();
    storage.saveConversation(conversation);
  }
});
// Another tab has changed the storage. Sending from a stale copy would overwrite its messages.
addEventListener("storage", ({ key }) => {
  if (key?.endsWith(current.id) && !streams.has(current.id)) openConversation(current.id);
  else chatEvents.dispatchEvent(new Event("change"));
});
