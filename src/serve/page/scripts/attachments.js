// The images that wait in the message box: chosen with the button, pasted or dropped.
//
// An image is kept as a data URL, which is also how the server takes it.

import { byId, element, icon } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp"];

let images = [];

/** It has a "change" event when the images change, and an "error" event with a `detail`. */
export const attachmentEvents = new EventTarget();

export const attachedImages = () => images;

export function setAttachedImages(urls) {
  images = urls;
  byId("attachments").replaceChildren(...images.map(thumbnail));
  attachmentEvents.dispatchEvent(new Event("change"));
}

function thumbnail(src, index) {
  const remove = element(
    "button",
    {
      type: "button",
      className: "quiet",
      ariaLabel: `Remove image ${index + 1}`,
      onclick: () => setAttachedImages(images.toSpliced(index, 1)),
    },
    icon("close"),
  );
  return element("li", {}, element("img", { src, alt: `Image ${index + 1}` }), remove);
}

async function attach(files) {
  for (const file of files) {
    try {
      if (!TYPES.includes(file.type)) throw new Error("it is not a PNG, JPEG or WebP image");
      const url = await dataUrl(file);
      setAttachedImages([...images, url]);
    } catch ({ message }) {
      const detail = `${file.name} was not attached: ${message}.`;
      attachmentEvents.dispatchEvent(new CustomEvent("error", { detail }));
    }
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

const picker = byId("image-picker");
picker.accept = TYPES.join(",");
picker.onchange = () => {
  attach([...picker.files]);
  picker.value = "";
};
byId("attach").onclick = () => picker.click();
byId("prompt").onpaste = (event) => {
  // Text that is copied from a document often comes with a picture of itself.
  if (!event.clipboardData.types.includes("text/plain")) attach([...event.clipboardData.files]);
};
document.body.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.body.ondrop = (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
