// The model picker.

import { listModels } from "./api.js";
import { byId, element } from "./dom.js";
import { preference, setPreference } from "./storage.js";

const picker = byId("model");

/** Returns the name of the chosen model, which is empty until the list has come. */
export const chosenModel = () => picker.value;

/** Fills the picker with the models that can chat, and keeps the last choice if it is among them. */
export async function loadModels() {
  const models = (await listModels()).filter((model) => model.generates_text);
  const last = models.find(({ id }) => id === (chosenModel() || preference("model")));
  const chosen = last ?? models.find(({ status }) => status !== "failed");
  const option = ({ id, status }) => {
    const label = status === "failed" ? `${id} (failed to load)` : id;
    return element("option", { value: id, selected: id === chosen?.id }, label);
  };
  picker.replaceChildren(...models.map(option));
}

picker.onchange = () => setPreference("model", picker.value);
