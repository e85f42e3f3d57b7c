// Starts the page, and joins its parts.

import { chatEvents, openConversation, showNotice, stopReply } from "./chat.js";
import { byId } from "./dom.js";
import { loadModels } from "./models.js";
import { runMonitor } from "./monitor.js";
import { closeDrawers } from "./panels.js";
import { showConversations } from "./sidebar.js";
import { preference, setPreference } from "./storage.js";

function setTheme(theme) {
  byId("theme").value = theme;
  document.documentElement.dataset.theme = theme;
  setPreference("theme", theme);
}

/** The URL's fragment names the open conversation, so that reloading and going back work. */
function followUrl() {
  openConversation(location.hash.slice(1));
}

setTheme(preference("theme") ?? "system");
byId("theme").onchange = (event) => setTheme(event.target.value);

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !closeDrawers()) stopReply();
});

chatEvents.addEventListener("change", showConversations);
addEventListener("hashchange", followUrl);
followUrl();

await loadModels().catch((error) => showNotice(error.message));
runMonitor();
