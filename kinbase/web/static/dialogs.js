import { formatCount, getElement } from "./elements.js";
import { getJson } from "./server.js";

const MAX_COMPLETIONS = 30;

/** Folds letter case and accents, for searching. */
export const foldText = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

/** Asks for a name, and resolves to `{text, is_listed}`, or to null if the user cancels. */
export function askForName(prompt, people, initialText = "") {
  const dialog = getElement("name-dialog");
  const input = getElement("name");
  const findPerson = () => {
    const text = input.value.normalize().trim().replace(/\s+/g, " ").toLowerCase();
    return people.find((person) => person.name.toLowerCase() === text);
  };
  input.oninput = () => {
    const text = foldText(input.value);
    const matches = people.values().filter((person) => foldText(person.name).includes(text));
    const options = matches.take(MAX_COMPLETIONS).map(({ name }) => new Option(name, name));
    getElement("names").replaceChildren(...options);
    const person = input.value === initialText ? null : findPerson();
    getElement("name-hint").textContent = person
      ? `Joins ${person.name}, who has ${formatCount(person.faceCount, "face")}.`
      : "";
  };
  getElement("name-prompt").textContent = prompt;
  input.value = initialText;
  input.oninput();
  dialog.returnValue = "";
  dialog.showModal();
  input.select();
  return new Promise((resolve) => {
    dialog.onclose = () =>
      resolve(dialog.returnValue ? { text: input.value, is_listed: Boolean(findPerson()) } : null);
  });
}

export function showPhoto(face) {
  const photo = getElement("photo");
  const caption = getElement("photo-caption");
  const path = `photos/${face.id}`;
  caption.textContent = face.path;
  photo.style.visibility = "hidden"; // it shows the previous photo until this one has loaded
  photo.onload = () => (photo.style.visibility = "");
  photo.onerror = () => getJson(path).catch((error) => (caption.textContent = error.message));
  photo.src = path;
  getElement("photo-dialog").showModal();
}
