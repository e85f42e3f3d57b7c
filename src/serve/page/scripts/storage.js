// What the browser keeps: preferences, and conversations.
//
// A conversation is `{id, updated, messages}`. Each has its own entry, so that two tabs do not
// overwrite each other's. The number in the prefix is the version of that format.

const PREFERENCE = "strata.";
const CONVERSATION = "strata.conversation.1.";

/** Returns a stored preference, or null. `area` is "localStorage" or "sessionStorage". */
export function preference(name, area = "localStorage") {
  return unlessBlocked(() => window[area].getItem(PREFERENCE + name), null);
}

/** Stores a preference, or removes it if `value` is null. */
export function setPreference(name, value, area = "localStorage") {
  unlessBlocked(() => {
    if (value === null) window[area].removeItem(PREFERENCE + name);
    else window[area].setItem(PREFERENCE + name, value);
  });
}

export function newConversation() {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { id, updated: Date.now(), messages: [] };
}

/** Returns a saved conversation, or null if it is absent or damaged. */
export function loadConversation(id) {
  return unlessBlocked(() => {
    const { updated, messages } = JSON.parse(localStorage.getItem(CONVERSATION + id));
    const isWhole = messages.length > 0 && messages.every((x) => typeof x.content === "string");
    return isWhole ? { id, updated, messages } : null;
  }, null);
}

/** Returns the saved conversations, newest first. */
export function listConversations() {
  return unlessBlocked(() => Object.keys(localStorage), [])
    .filter((key) => key.startsWith(CONVERSATION))
    .map((key) => loadConversation(key.slice(CONVERSATION.length)))
    .filter(Boolean)
    .sort((a, b) => b.updated - a.updated);
}

/** Saves a conversation. Returns false if the browser's storage is full or blocked. */
export function saveConversation(conversation) {
  conversation.updated = Date.now();
  return unlessBlocked(() => {
    localStorage.setItem(CONVERSATION + conversation.id, JSON.stringify(conversation));
    return true;
  }, false);
}

export function deleteConversation(id) {
  unlessBlocked(() => localStorage.removeItem(CONVERSATION + id));
}

/** Returns what `action` gives, or `fallback` if it throws. The page works without storage. */
function unlessBlocked(action, fallback) {
  try {
    return action();
  } catch {
    return fallback;
  }
}
