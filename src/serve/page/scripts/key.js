// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";
import { preference, setPreference } from "./storage.js";

const dialog = byId("key-dialog");

let key = preference("key", "sessionStorage") ?? preference("key");
/** The answer of the dialog that is open, which all refused requests wait for. */
let answer = null;

export const apiKey = () => key;

/** Asks for the key. Resolves to false if the user closes the dialog without giving one. */
export function askForKey() {
  answer ??= new Promise((resolve) => {
    byId("key-refused").hidden = key === null;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isGiven = dialog.returnValue === "connect";
      if (isGiven) setKey(byId("key").value.trim(), byId("remember-key").checked);
      byId("key").value = "";
      answer = null;
      resolve(isGiven);
    };
    dialog.showModal();
  });
  return answer;
}

/** Keeps a key until the tab closes, or for good if `isRemembered`. */
function setKey(value, isRemembered) {
  key = value;
  setPreference("key", key, "sessionStorage");
  setPreference("key", isRemembered ? key : null);
  byId("forget-key").hidden = key === null;
}

byId("forget-key").hidden = key === null;
byId("forget-key").onclick = () => setKey(null, false);
