import { LazyList, createElement } from "./elements.js";

/** A grid of items that are selected by mouse or keyboard. Each item has a unique `id`. */
export class SelectionGrid {
  element = createElement("div", { role: "listbox", ariaMultiSelectable: "true" });
  #selectedIds = new Set();
  #focusIndex = 0;
  #anchorIndex = 0;
  #list;
  #createOption;
  #onChange;
  #onOpen;

  constructor(label, createOption, onChange, onOpen) {
    this.element.ariaLabel = label;
    this.element.onkeydown = (event) => this.#handleKey(event);
    this.#createOption = createOption;
    this.#onChange = onChange;
    this.#onOpen = onOpen;
  }

  get selectedCount() {
    return this.#selectedIds.size;
  }

  /** Replaces the items. Those that remain keep their selection and focus. */
  setItems(items) {
    const hadFocus = this.element.contains(document.activeElement);
    const focusedId = this.#list?.items[this.#focusIndex]?.id;
    const index = items.findIndex((item) => item.id === focusedId);
    this.#focusIndex = index >= 0 ? index : Math.max(0, Math.min(this.#focusIndex, items.length - 1));
    this.#anchorIndex = this.#focusIndex;
    this.#selectedIds = this.#selectedIds.intersection(new Set(items.map((item) => item.id)));
    this.#list = new LazyList(this.element, items, (...args) => this.#createChild(...args));
    if (hadFocus) this.focus();
    this.#onChange();
  }

  /** Returns the selected items, or without any the one that has the focus. */
  getTargets() {
    const { items } = this.#list;
    if (this.#selectedIds.size) return items.filter((item) => this.#selectedIds.has(item.id));
    const hasFocus = this.element.contains(document.activeElement);
    return hasFocus ? [items[this.#focusIndex]] : [];
  }

  focus(index = this.#focusIndex) {
    const child = this.#list.getChild(index);
    if (!child) return;
    this.#list.getChild(this.#focusIndex).tabIndex = -1;
    this.#focusIndex = index;
    child.tabIndex = 0;
    child.focus();
  }

  selectAll(isSelected) {
    this.#setSelected(0, this.#list.items.length - 1, isSelected);
  }

  #createChild(item, index) {
    return Object.assign(this.#createOption(item), {
      role: "option",
      tabIndex: index === this.#focusIndex ? 0 : -1,
      ariaSelected: this.#selectedIds.has(item.id),
      onclick: (event) => this.#select(index, event.shiftKey),
      ondblclick: (event) => this.#onOpen(item, event.target),
    });
  }

  #select(index, isRange) {
    if (!isRange) this.#anchorIndex = index;
    const isSelected = isRange || !this.#selectedIds.has(this.#list.items[index].id);
    const [first, last] = [index, this.#anchorIndex].sort((a, b) => a - b);
    this.#setSelected(first, last, isSelected);
    this.focus(index);
  }

  #setSelected(first, last, isSelected) {
    for (let index = first; index <= last; index++) {
      this.#selectedIds[isSelected ? "add" : "delete"](this.#list.items[index].id);
      this.element.children[index]?.setAttribute("aria-selected", isSelected);
    }
    this.#onChange();
  }

  #countColumns() {
    const { children } = this.element;
    const count = [].findIndex.call(children, (child) => child.offsetTop > children[0].offsetTop);
    return count > 0 ? count : children.length;
  }

  #handleKey(event) {
    if (event.altKey || event.metaKey) return;
    const lastIndex = this.#list.items.length - 1;
    const steps = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -this.#countColumns(),
      ArrowDown: this.#countColumns(),
      Home: -lastIndex,
      End: lastIndex,
    };
    if (event.key in steps) {
      const index = Math.max(0, Math.min(lastIndex, this.#focusIndex + steps[event.key]));
      if (event.shiftKey) {
        this.#select(index, true);
      } else {
        this.#anchorIndex = index;
        this.focus(index);
      }
    } else if (event.key === " ") {
      this.#select(this.#focusIndex, event.shiftKey);
    } else if (event.key === "Enter") {
      this.#onOpen(this.#list.items[this.#focusIndex], event.target);
    } else if (event.key === "Escape") {
      this.selectAll(false);
    } else {
      return;
    }
    event.preventDefault();
  }
}
