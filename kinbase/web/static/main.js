// The list of people, the current view, the keys, and changes that were made elsewhere.

import { foldText } from "./dialogs.js";
import { LazyList, createElement, getElement } from "./elements.js";
import { getJson, postJson } from "./server.js";
import * as views from "./views.js";

const POLL_INTERVAL_MS = 2000;

let revision = "";
let peopleList;
let isCommandRunning = false;
let viewHash;

const page = {
  people: [],
  view: null,

  setHeading(title, summary, selectedCount = 0) {
    const details = selectedCount ? `${summary}, ${selectedCount} selected` : summary;
    getElement("heading").replaceChildren(title, " ", createElement("small", {}, details));
  },

  showError: (error) => showMessage(error.message, true),

  /** Runs one command at a time, so that none applies to items that the last one has moved. */
  async runCommand(run) {
    if (isCommandRunning) return;
    isCommandRunning = true;
    await Promise.try(run).catch(page.showError);
    isCommandRunning = false;
  },

  /** Posts an edit and shows its result. With `followPerson`, it opens the faces' new person. */
  async commitEdit(path, body, followPerson = false) {
    showMessage("Saving…");
    let result;
    try {
      result = await postJson(path, body);
      if (followPerson && result.person) {
        history.replaceState(null, "", views.getPersonHash(result.person));
      }
    } finally {
      await refreshPage();
    }
    showMessage(`${result.message}.`);
  },
};

function showMessage(text, isError = false) {
  getElement("message").textContent = text;
  getElement("message").classList.toggle("error", isError);
}

function showWarnings(warnings) {
  const text = warnings.join(" ");
  if (getElement("warnings").textContent !== text) getElement("warnings").textContent = text;
}

async function undoLatestEdit() {
  const { actions } = await getJson("history");
  const action = actions.find(({ is_undone }) => !is_undone);
  if (!action) throw new Error("There is nothing to undo.");
  await page.commitEdit("undo", { number: action.number, is_undone: true });
}

function openAdjacentPerson(step) {
  const index = peopleList.items.findIndex(({ name }) => name === page.view.personName);
  const person = peopleList.items[Math.max(0, index + step)];
  if (person) location.hash = views.getPersonHash(person.name);
}

const GLOBAL_COMMANDS = [
  { key: "u", label: "Undo", run: undoLatestEdit },
  { key: "?", label: "Keys", run: () => getElement("help-dialog").showModal() },
];
const NAVIGATION_COMMANDS = [
  { key: "j", run: () => openAdjacentPerson(1) },
  { key: "k", run: () => openAdjacentPerson(-1) },
  { key: "/", run: () => getElement("filter").select() },
  ...["suggestions", "unassigned", "history"].map((name, index) => ({
    key: `${index + 1}`,
    run: () => (location.hash = name),
  })),
];

function createButton({ key, label, run }) {
  const properties = { ariaKeyShortcuts: key, onclick: () => page.runCommand(run) };
  return createElement("button", properties, label, createElement("kbd", { ariaHidden: true }, key));
}

function handleKey(event) {
  if (event.target.closest("input, dialog") || event.altKey || event.repeat) return;
  const isModified = event.ctrlKey || event.metaKey;
  const key = isModified ? { z: "u", a: "a" }[event.key] : event.key.toLowerCase();
  const commands = [...page.view.commands, ...GLOBAL_COMMANDS, ...NAVIGATION_COMMANDS];
  const command = commands.find((candidate) => candidate.key === key);
  if (!command) return;
  event.preventDefault();
  page.runCommand(command.run);
}

function markCurrentLink() {
  document.querySelector("nav [aria-current]")?.removeAttribute("aria-current");
  const index = peopleList.items.findIndex(({ name }) => name === page.view.personName);
  const link = index < 0 ? getElement(`${viewHash.slice(1)}-link`) : peopleList.getChild(index);
  link?.setAttribute("aria-current", true);
  link?.scrollIntoView({ block: "nearest" });
}

function showPeople() {
  const text = foldText(getElement("filter").value.trim());
  const people = page.people.filter(({ name }) => !text || foldText(name).includes(text));
  peopleList = new LazyList(getElement("people"), people, (item) => views.createPersonLink(item));
}

function createView(hash) {
  if (hash === "#suggestions") return views.createSuggestionsView(page);
  if (hash === "#history") return views.createHistoryView(page);
  return views.createPersonView(page, decodeURIComponent(hash.split("/")[1] ?? ""));
}

/** Shows the view that the address names, with the latest data. */
async function refreshView() {
  if (location.hash === viewHash) return page.view.refresh();
  viewHash = location.hash;
  const view = createView(viewHash);
  page.view = view;
  getElement("toolbar").replaceChildren(...view.commands.map(createButton));
  getElement("items").replaceChildren(view.element);
  getElement("relatives").replaceChildren(...(view.personName ? ["…"] : []));
  page.setHeading("", "Loading…");
  markCurrentLink();
  await view.refresh();
  if (page.view === view) view.grid?.focus();
}

async function refreshPage() {
  const album = await getJson("album");
  const findCover = () => page.people.find(({ name }) => name === page.view?.personName)?.coverId;
  const previousCoverId = findCover();
  revision = album.revision;
  page.people = album.people.map(([name, faceCount, coverId]) => ({ name, faceCount, coverId }));
  document.title = `${album.title} – kinbase review`;
  getElement("title").textContent = album.title;
  getElement("filter").placeholder = `Find among ${page.people.length.toLocaleString("en")} people`;
  getElement("unassigned-link").textContent = `Unassigned (${album.unassigned})`;
  showWarnings(album.warnings);
  showPeople();
  const isPersonGone = location.hash === viewHash && page.view.personName && !findCover();
  if (!location.hash || isPersonGone) {
    const person = page.people.find(({ coverId }) => coverId === previousCoverId) ?? page.people[0];
    history.replaceState(null, "", person ? views.getPersonHash(person.name) : "#unassigned");
  }
  await refreshView();
  markCurrentLink();
}

async function pollForChanges() {
  try {
    const status = await getJson("status");
    showWarnings(status.warnings);
    if (status.revision !== revision && !isCommandRunning) await refreshPage();
  } catch (error) {
    page.showError(error);
  }
  setTimeout(pollForChanges, POLL_INTERVAL_MS);
}

getElement("global-commands").append(...GLOBAL_COMMANDS.map(createButton));
getElement("filter").oninput = showPeople;
getElement("filter").onkeydown = (event) => {
  if (event.key !== "Enter" || !peopleList.items.length) return;
  location.hash = views.getPersonHash(peopleList.items[0].name);
  page.view.grid?.focus();
};
addEventListener("hashchange", () => refreshView().catch(page.showError));
addEventListener("keydown", handleKey);
pollForChanges();
