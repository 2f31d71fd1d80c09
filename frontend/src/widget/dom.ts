/** Builds DOM without parsing markup, so text stays text and Trusted Types have nothing to check. */

type Attributes = Record<string, string | number | undefined>;

function filled<Made extends Element>(
  made: Made,
  attributes: Attributes,
  children: (Node | string)[],
): Made {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) made.setAttribute(name, String(value));
  }
  made.append(...children);
  return made;
}

export function html<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag: string, attributes: Attributes, ...children: (Node | string)[]): Element {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Make `shown` hold what `fresh` holds, keeping its nodes so that a selection survives. */
export function patch(shown: Element, fresh: Element): void {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) {
      shown.append(node);
    } else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (old instanceof HTMLButtonElement && node instanceof HTMLButtonElement) {
      // It may have the focus, or be saying "Copied".
    } else if (old instanceof Element && old.cloneNode().isEqualNode(node.cloneNode())) {
      patch(old, node as Element);
    } else {
      old.replaceWith(node);
    }
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild?.remove();
}
