// The model picker.

import { listModels } from "./api.js";
import { byId, element } from "./dom.js";
import { preference, setPreference } from "./storage.js";

const picker = byId("model");

/** Returns the name of the chosen model, which is empty until the list has come. */
export const chosenModel = () => picker.value;

/** Fills the picker from the server, and keeps the last choice if that model is still served. */
export async function loadModels() {
  const models = await listModels();
  const last = models.find(({ id }) => id === preference("model"));
  const chosen = last ?? models.find((model) => model.generates_text);
  const option = ({ id }) => element("option", { value: id, selected: id === chosen?.id }, id);
  picker.replaceChildren(...models.map(option));
}

picker.onchange = () => setPreference("model", picker.value);
