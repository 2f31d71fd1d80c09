/** The demo page. */

import type { ChatEvents } from "../client/chat.js";
import { MODES } from "../client/protocol.js";
import { showLive } from "./live.js";
import { element } from "./page.js";
import { showRace } from "./racetrack.js";
import { showWaits } from "./waits.js";

await customElements.whenDefined("earlyfill-chat");
const widget = element<HTMLElementTagNameMap["earlyfill-chat"]>("chat");
showLive(widget);
showWaits(widget);

// The widget starts with no mode of its own, so it is granted the most that the server allows.
const server =
  widget.chat?.server ??
  (await new Promise<ChatEvents["ready"]>((resolve) => widget.chat?.on("ready", resolve)));
const modes = MODES.slice(0, MODES.indexOf(server.mode) + 1);
element("model").textContent = server.model;
for (const choice of element("modes").querySelectorAll("input")) {
  choice.disabled = !modes.some((mode) => mode === choice.value);
  choice.checked = choice.value === server.mode;
  choice.addEventListener("change", () => widget.setAttribute("mode", choice.value));
}
showRace(widget, modes);
