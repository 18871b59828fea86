// Builders of DOM elements. Strings always become text nodes, never markup.

const CHUNK_SIZE = 150;

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createCrop(faceId, size, title = "") {
  const properties = { loading: "lazy", width: size, height: size, alt: title, title };
  return createElement("img", { ...properties, src: `crops/${faceId}` });
}

export const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Appends an element for each item to `container`, a chunk at a time as they scroll into view. */
export class LazyList {
  #observer = new IntersectionObserver((entries) => {
    if (entries.some((entry) => entry.isIntersecting)) {
      this.getChild(this.container.children.length);
    }
  });

  constructor(container, items, createChild) {
    Object.assign(this, { container, items, createChild });
    container.replaceChildren();
    this.getChild(0);
  }

  /** Returns the element of item `index`, after creating all up to it. */
  getChild(index) {
    const { children } = this.container;
    if (index >= children.length) {
      const start = children.length;
      const fragment = new DocumentFragment();
      for (const [offset, item] of this.items.slice(start, index + CHUNK_SIZE).entries()) {
        fragment.append(this.createChild(item, start + offset));
      }
      this.container.append(fragment);
      this.#observer.disconnect();
      if (children.length < this.items.length) {
        this.#observer.observe(children[children.length - CHUNK_SIZE / 2]);
      }
    }
    return children[index];
  }
}
