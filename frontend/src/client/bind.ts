import type { Chat } from "./chat.js";

const COMPOSING = 229; // Safari's only sign that this Enter just confirmed a composition

/**
 * Keep a textarea and a chat's box the same, in both directions. Enter submits, unless
 * `sendOnEnter` is false. Returns a function that undoes the binding.
 */
export function bindTextarea(
  chat: Chat,
  textarea: HTMLTextAreaElement,
  { sendOnEnter = true }: { sendOnEnter?: boolean } = {},
): () => void {
  const listening = new AbortController();
  const { signal } = listening;
  const read = () => chat.input(textarea.value);
  const enter = (event: KeyboardEvent) => {
    if (event.key !== "Enter" || event.shiftKey || event.defaultPrevented) return;
    if (event.isComposing || event.keyCode === COMPOSING) return;
    event.preventDefault();
    if (event.repeat) return; // a key that is held down would also send what comes back to the box
    read();
    chat.submit(undefined, event.timeStamp);
  };
  // A reset fires no input event, and empties the textarea only after its own event.
  const reset = ({ target }: Event) => {
    if (target === textarea.form) setTimeout(() => signal.aborted || read());
  };

  let known: string | undefined;
  const write = () => {
    if (chat.box === known) return;
    known = chat.box;
    if (textarea.value === known) return;
    // Past React's own setter and with an event, so that a controlled textarea follows too.
    Reflect.set(HTMLTextAreaElement.prototype, "value", known, textarea);
    textarea.dispatchEvent(new Event("input", { bubbles: true, composed: true }));
  };

  if (textarea.value) read();
  write();
  const stopWriting = chat.on("change", write);
  textarea.addEventListener("input", read, { signal });
  if (sendOnEnter) textarea.addEventListener("keydown", enter, { signal });
  (textarea.form ?? textarea.ownerDocument).addEventListener("reset", reset, { signal });
  return () => {
    stopWriting();
    listening.abort();
  };
}
