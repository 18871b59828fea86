// A view has `commands`, a `refresh` function and optionally a `grid`. It gets the `page` of main.js.

import { askForName, showPhoto } from "./dialogs.js";
import { LazyList, createCrop, createElement, formatCount, getElement } from "./elements.js";
import { SelectionGrid } from "./selection.js";
import { getJson } from "./server.js";

const RATIO_NOTE = "In a large album some strangers score high by chance.";
const SCORE_NOTE =
  "These are scores without a meaning of their own. For likelihood ratios, run `kinbase group` " +
  "with a model directory from `finetune` or `calibrate`, and leave that directory in place.";

export const getPersonHash = (name) => `#person/${encodeURIComponent(name)}`;

export function createPersonLink({ name, faceCount, coverId }, size = 40) {
  return createElement(
    "a",
    { className: "person", href: getPersonHash(name) },
    createCrop(coverId, size),
    createElement("span", {}, name),
    createElement("small", {}, faceCount.toLocaleString("en")),
  );
}

/** Returns a command's function, which calls `run` with the grid's targets if it has any. */
function applyToTargets(grid, run) {
  return async () => {
    const targets = grid.getTargets();
    if (!targets.length) throw new Error("Nothing is selected.");
    await run(targets);
  };
}

function createSelectAllCommand(grid) {
  return { key: "a", label: "Select all", run: () => grid.selectAll(true) };
}

/** The faces of the person `name`, or for "" the unassigned faces. */
export function createPersonView(page, name) {
  let faces = [];
  const showHeading = () =>
    page.setHeading(name || "Unassigned", formatCount(faces.length, "face"), grid.selectedCount);
  const createOption = (face) =>
    createElement("div", { className: "face" }, createCrop(face.id, 112, face.path));
  const grid = new SelectionGrid("Faces", createOption, showHeading, showPhoto);

  const editFaces = (path, getArguments) =>
    applyToTargets(grid, async (targets) => {
      const faceIds = targets.map((face) => face.id);
      const editArguments = await getArguments(formatCount(faceIds.length, "face"));
      if (!editArguments) return;
      await page.commitEdit(path, { face_ids: faceIds, source: name, ...editArguments });
    });
  const askForTarget = async (facesText) => {
    const target = await askForName(`Move ${facesText} to`, page.people);
    return target && { target };
  };
  const renameTo = async (prompt, initialText) => {
    const newName = await askForName(prompt, page.people, initialText);
    if (!newName || newName.text === name) return;
    await page.commitEdit("rename", { person: name, name: newName }, true);
  };
  const personCommands = [
    { key: "x", label: "Exclude", run: editFaces("move", () => ({ target: null })) },
    { key: "n", label: "Name", run: () => renameTo(`Name of ${name}`, name) },
    { key: "g", label: "Merge", run: () => renameTo(`Merge ${name} into`) },
  ];
  const commands = [
    createSelectAllCommand(grid),
    { key: "m", label: "Move", run: editFaces("move", askForTarget) },
    { key: "s", label: name ? "Split" : "New person", run: editFaces("split", () => ({})) },
    ...(name ? personCommands : []),
  ];

  async function showRelatives() {
    const result = await getJson("relatives", { name });
    if (page.view !== view) return;
    const entries = result.relatives.flatMap(({ person, score, likelihood_ratio, meaning }) => {
      const listedPerson = page.people.find((other) => other.name === person);
      const evidence = likelihood_ratio
        ? `Ratio ${likelihood_ratio.toPrecision(2)}. ${meaning}`
        : `Score ${score.toFixed(2)}`;
      return listedPerson ? [createPersonLink(listedPerson, 64), createElement("p", {}, evidence)] : [];
    });
    const note = `${result.has_ratios ? RATIO_NOTE : SCORE_NOTE} ${result.notice}`;
    getElement("relatives").replaceChildren(
      createElement("h3", {}, "Likely relatives"),
      ...entries,
      createElement("small", {}, entries.length ? note : "None can be suggested."),
    );
  }

  async function refresh() {
    ({ faces } = await getJson("person", { name }));
    if (page.view !== view) return;
    grid.setItems(faces);
    if (name && faces.length) showRelatives().catch(page.showError);
    else getElement("relatives").replaceChildren();
  }

  const view = { element: grid.element, grid, commands, refresh, personName: name };
  return view;
}

function describeSuggestion({ face_id, source, target }) {
  if (!face_id) return `Merge ${source} into ${target}?`;
  if (!target) return `Exclude this face from ${source}?`;
  return `Move this face from ${source || "unassigned"} to ${target}?`;
}

export function createSuggestionsView(page) {
  let items = [];
  const showHeading = () =>
    page.setHeading("Suggestions", items.length || "none", grid.selectedCount);
  const createCrops = (faces) =>
    faces.map((face) => Object.assign(createCrop(face.id, 64, face.path), { face }));
  const createOption = (item) =>
    createElement(
      "div",
      { className: "suggestion" },
      createElement("p", {}, describeSuggestion(item.suggestion)),
      createElement(
        "div",
        {},
        ...createCrops(item.moved_faces),
        createElement("span", { className: "separator" }, item.suggestion.target ? "→" : "≠"),
        ...createCrops(item.other_faces),
      ),
    );
  const openPhoto = (item, element) => showPhoto(element.face ?? item.moved_faces[0]);
  const grid = new SelectionGrid("Suggestions", createOption, showHeading, openPhoto);
  const decide = (isAccepted) =>
    applyToTargets(grid, (targets) => {
      const suggestions = targets.map((item) => item.suggestion);
      return page.commitEdit("decide", { suggestions, is_accepted: isAccepted });
    });
  const commands = [
    createSelectAllCommand(grid),
    { key: "y", label: "Accept", run: decide(true) },
    { key: "r", label: "Reject", run: decide(false) },
  ];

  async function refresh() {
    const { suggestions } = await getJson("suggestions");
    if (page.view !== view) return;
    items = suggestions.map((item) => ({ ...item, id: JSON.stringify(item.suggestion) }));
    grid.setItems(items);
  }

  const view = { element: grid.element, grid, commands, refresh };
  return view;
}

export function createHistoryView(page) {
  const element = createElement("div", {});

  function createRow({ number, description, is_undone }) {
    const toggle = async () => {
      await page.commitEdit("undo", { number, is_undone: !is_undone });
      getElement(`action-${number}`)?.focus();
    };
    const properties = { id: `action-${number}`, onclick: () => page.runCommand(toggle) };
    return createElement(
      "div",
      { className: is_undone ? "action undone" : "action" },
      createElement("button", properties, is_undone ? "Redo" : "Undo"),
      createElement("span", {}, description),
    );
  }

  async function refresh() {
    const { actions } = await getJson("history");
    if (page.view !== view) return;
    page.setHeading("History", formatCount(actions.length, "edit"));
    new LazyList(element, actions, createRow);
  }

  const view = { element, commands: [], refresh };
  return view;
}
