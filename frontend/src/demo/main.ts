/** The demo page. It runs before the widget's script, so that the widget starts in the saved mode. */

import { MODES } from "../client/protocol.js";
import { read, write } from "../client/storage.js";
import { showWait } from "./comparison.js";
import { showLive } from "./live.js";
import { network } from "./network.js";
import { element, OBSTACLE, SERVER, type Widget } from "./page.js";
import { showRace } from "./racetrack.js";
import { timeWaits } from "./waits.js";

const MODE_KEY = "earlyfill:v1:demo-mode";

const widget = element<Widget>("chat");
const modes = MODES.slice(0, MODES.indexOf(SERVER.mode) + 1);
const mode = modes.find((each) => each === read("sessionStorage", MODE_KEY)) ?? modes.at(-1);
widget.setAttribute("mode", mode ?? "off");
for (const choice of element("modes").querySelectorAll("input")) {
  choice.disabled = !modes.some((each) => each === choice.value);
  choice.checked = choice.value === mode;
  choice.addEventListener("change", () => {
    write("sessionStorage", MODE_KEY, choice.value);
    widget.setAttribute("mode", choice.value);
  });
}

const delay = element<HTMLSelectElement>("round-trip");
delay.addEventListener("change", () => {
  network.roundTripMs = Number(delay.value);
});
element(SERVER.sendsDrafts ? "drafts-sent" : "drafts-not-sent").hidden = false;
if (OBSTACLE) element("cause").textContent = OBSTACLE;
widget.addEventListener("earlyfill-ready", ({ detail }) => {
  element("model").textContent = detail.model;
});

customElements.whenDefined("earlyfill-chat").then(() => {
  const renderLive = showLive(widget);
  const race = showRace(widget, modes);
  timeWaits(widget, (wait) => {
    showWait(wait);
    race.allow(wait.stage === "done");
    delay.disabled = wait.stage !== "done"; // both waits must have the same
    renderLive();
  });
});
