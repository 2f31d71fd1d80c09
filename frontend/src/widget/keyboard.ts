/** Keeps the widget's keys and focus apart from those of the page around it. */

const TYPING = ["keydown", "keypress", "keyup", "paste"] as const;
const OURS = ["Enter", "Escape", "Tab"]; // the widget's own listeners need these

/**
 * A page's shortcuts spare its text fields, but to the page ours looks like any other element. So
 * it hears none of the typing, except with Ctrl or Command.
 */
export function hideTyping(textarea: HTMLTextAreaElement, signal: AbortSignal): void {
  const stop = (event: Event) => {
    const { key, metaKey, ctrlKey, altKey } = event as KeyboardEvent;
    if (metaKey || (ctrlKey && !altKey)) return; // both together are AltGr
    const isEarly = event.currentTarget !== textarea;
    const isInBox = event.composedPath()[0] === textarea;
    if (isEarly ? isInBox && !OURS.includes(key) : key === "Enter") event.stopPropagation();
  };
  for (const type of TYPING) {
    addEventListener(type, stop, { capture: true, signal }); // before the page's capturing ones
    textarea.addEventListener(type, stop, { signal });
  }
}

/** For a panel that covers the page: Tab goes round inside it. */
export function wrapTab(event: KeyboardEvent, panel: HTMLElement): void {
  const stops = [
    ...panel.querySelectorAll<HTMLElement>("button, textarea, input, a, summary, [tabindex='0']"),
  ].filter((each) => !each.matches(":disabled") && each.checkVisibility());
  const [edge, other] = event.shiftKey ? [stops[0], stops.at(-1)] : [stops.at(-1), stops[0]];
  if (event.target !== edge && !(event.shiftKey && event.target === panel)) return;
  event.preventDefault();
  other?.focus();
}

/** If the focused control is removed, hidden or disabled, the focus goes to `home`. */
export function keepFocus(panel: HTMLElement, home: () => HTMLElement): void {
  let focused: HTMLElement | undefined;
  const isGone = (control: HTMLElement) =>
    control.matches(":disabled") || !control.checkVisibility();
  panel.addEventListener("focusin", ({ target }) => {
    focused = target as HTMLElement;
  });
  // Removing a control may send this event too, while it is still there.
  panel.addEventListener("focusout", ({ target }) =>
    setTimeout(() => {
      if (focused === target && !focused.matches(":focus")) focused = undefined;
    }),
  );
  new MutationObserver(() => {
    const isElsewhere = ![document.body, null].includes(document.activeElement as HTMLElement);
    if (!focused || !isGone(focused) || (isElsewhere && !focused.matches(":focus"))) return;
    home().focus({ preventScroll: true });
  }).observe(panel, { subtree: true, childList: true, attributeFilter: ["hidden", "disabled"] });
}

/**
 * After the first half of a double click, the button may have gone or mean something else. So the
 * second half neither acts nor takes the focus.
 */
export function ignoreSecondClicks(panel: HTMLElement): void {
  let beganOnButton = false;
  const isOnButton = ({ target }: Event) => Boolean((target as Element).closest("button"));
  panel.addEventListener("mousedown", (event) => {
    if (event.detail < 2) beganOnButton = isOnButton(event);
    else if (beganOnButton) event.preventDefault();
  });
  const stopSecond = (event: MouseEvent) => {
    if (event.detail > 1 && isOnButton(event)) event.stopPropagation();
  };
  panel.addEventListener("click", stopSecond, { capture: true });
}
