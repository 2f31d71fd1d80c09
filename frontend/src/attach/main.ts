/**
 * `earlyfill-attach.js`: reports the text box of somebody else's chat page.
 *
 * It only listens. It cancels no event, patches nothing, and lets no error of its own escape.
 */

import { consent, onConsent, setConsent } from "../widget/consent.js";
import { Notice } from "./notice.js";
import { PageBox } from "./page-box.js";
import { Reporter } from "./reporter.js";

// Editors and frameworks change a box without any event, and a page its address.
const POLL_MS = 100;
const COMPOSING = 229; // Safari's only sign that this Enter just confirmed a composition
const STARTED = Symbol.for("earlyfill-attach");

function guarded<Given extends unknown[]>(work: (...given: Given) => void) {
  return (...given: Given) => {
    try {
      work(...given);
    } catch (error) {
      console.debug("earlyfill:", error);
    }
  };
}

function attach(script: HTMLScriptElement): void {
  const { selector, label, notice: place, shareTyping } = script.dataset;
  if (!selector) throw new Error("give the tag a data-selector for the text box");
  document.querySelector(selector); // throws now if it is malformed
  "".toWellFormed(); // and this in an old browser

  const box = new PageBox(selector);
  const reporter = new Reporter(new URL("typing", script.src).href.replace(/^http/, "ws"));
  const notice = new Notice(setConsent, label, place);
  let choice = consent();
  let address = location.href;

  const check = () => {
    const element = box.find();
    const sharing = choice ?? shareTyping !== "false";
    if (choice === false) consent(); // writes it back, in case the page has cleared its storage
    notice.show(element, sharing);
    const text = box.text(sharing);
    if (!sharing) return reporter.close();
    if (address !== location.href) reporter.moved();
    address = location.href;
    if (element) reporter.open();
    reporter.text(text);
    const isFocused = !!element?.matches(":focus-within") && document.hasFocus();
    reporter.watch(isFocused, !!element?.isContentEditable);
  };

  // Capturing at the window, so that we come before the page empties the box or stops the event.
  const on = <Type extends keyof WindowEventMap>(
    type: Type,
    listener: (event: WindowEventMap[Type]) => void,
  ) => addEventListener(type, guarded(listener), { capture: true, passive: true });

  const press = (event: Event) => {
    const path = event.composedPath();
    if (box.isIn(path) || path.includes(notice.element)) return;
    check();
    const isLink = path.some((each) => each instanceof HTMLAnchorElement && each.href);
    if (isLink || event.type === "pointerdown") reporter.notSend();
    if (!isLink) reporter.maybeSend();
  };
  for (const type of ["pointerdown", "click", "submit"] as const) on(type, press);

  on("keydown", (event) => {
    if (!box.takeFrom(event)) return;
    check();
    const isEnter = event.key === "Enter" && !event.shiftKey;
    if (isEnter && !event.isComposing && event.keyCode !== COMPOSING) reporter.maybeSend();
    else reporter.notSend();
  });
  for (const type of ["beforeinput", "cut", "paste"] as const) {
    on(type, (event) => {
      if (!box.takeFrom(event)) return;
      check();
      // Some pages let Enter add its line break before they empty the box.
      if (!/LineBreak|Paragraph/.test((event as InputEvent).inputType)) reporter.notSend();
    });
  }
  on("input", (event) => box.takeFrom(event) && check());
  on("popstate", () => reporter.notSend());
  on("pagehide", () => {
    check();
    reporter.close();
  });
  onConsent(
    guarded(() => {
      choice = consent();
      check();
    }),
  );
  setInterval(guarded(check), POLL_MS);
}

try {
  const script = (document.currentScript ??
    document.querySelector('script[src*="earlyfill-attach.js"]')) as HTMLScriptElement;
  // Two sockets for one box would each have the same drafts made.
  if (!Reflect.has(window, STARTED)) attach(script);
  Reflect.set(window, STARTED, true);
} catch (error) {
  console.warn("earlyfill is off:", error);
}
