// The button that copies a reply or a block of code.

import { element, icon } from "./dom.js";

const CONFIRMATION_MS = 1500;

/** Returns a button that copies what `textOf(button)` gives when it is pressed. */
export function copyButton(label, textOf) {
  const caption = element("span", {}, "Copy");
  const button = element("button", { className: "quiet", ariaLabel: label }, icon("copy"), caption);
  button.onclick = async () => {
    caption.textContent = (await copy(textOf(button))) ? "Copied" : "Not copied";
    setTimeout(() => (caption.textContent = "Copy"), CONFIRMATION_MS);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // There is no `navigator.clipboard` over plain HTTP, except on localhost.
    return copyBySelecting(text);
  }
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = element("textarea", { className: "unseen", value: text, readOnly: true });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  return isCopied;
}
