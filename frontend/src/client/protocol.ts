/** The client's names for the generated types. docs/protocol.md says what the messages mean. */

import type * as wire from "./messages.js";

export type { ClientMessage, Done, Hello, Ready, ServerMessage, Stats } from "./messages.js";
export { MODES, VERSION } from "./messages.js";

export type Mode = wire.Ready["mode"];
export type Reason = wire.Done["reason"];
export type ReplyOptions = wire.Options;
export type Submission = Omit<wire.Submit, "type">;
export type Status = Omit<wire.Status, "type">;
export type Piece = wire.Delta | wire.Reasoning;

/** The protocol counts code points, where `length` counts UTF-16 units. */
export function codePoints(text: string): number {
  return [...text].length;
}
