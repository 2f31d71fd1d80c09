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
  const read = () => chat.input(textarea.value);
  const enter = (event: KeyboardEvent) => {
    if (event.key !== "Enter" || event.shiftKey || event.defaultPrevented) return;
    if (event.isComposing || event.keyCode === COMPOSING) return;
    event.preventDefault();
    read();
    chat.submit();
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
  textarea.addEventListener("input", read);
  if (sendOnEnter) textarea.addEventListener("keydown", enter);
  return () => {
    stopWriting();
    textarea.removeEventListener("input", read);
    textarea.removeEventListener("keydown", enter);
  };
}
