// The list of saved conversations.

import { currentId, focusPrompt, removeConversation } from "./chat.js";
import { byId, element, icon } from "./dom.js";
import { closeDrawers } from "./panels.js";
import { listConversations } from "./storage.js";

const TITLE_LENGTH = 80;

export function showConversations() {
  byId("conversations").replaceChildren(...listConversations().map(entry));
}

function entry({ id, messages }) {
  const title = messages[0].content.trim().slice(0, TITLE_LENGTH) || "Image";
  const ariaCurrent = id === currentId() ? "page" : null;
  const link = element("a", { href: `#${id}`, title, ariaCurrent, onclick: goToChat }, title);
  const remove = element(
    "button",
    { className: "quiet", ariaLabel: `Delete ${title}` },
    icon("delete"),
  );
  remove.onclick = () => {
    if (!confirm(`Delete “${title}”?`)) return;
    removeConversation(id);
    byId("new-chat").focus();
  };
  return element("li", {}, link, remove);
}

function goToChat() {
  closeDrawers();
  // Following a link moves the focus, so this has to come after that.
  setTimeout(focusPrompt);
}

byId("new-chat").onclick = () => {
  location.hash = "";
  goToChat();
};
