/** The client's names for the generated types. docs/protocol.md says what the messages mean. */

import type * as wire from "./messages.js";

export type { ClientMessage, Done, Draft, Hello, Ready, ServerMessage, Stats } from "./messages.js";
export { MODES, VERSION } from "./messages.js";

export type Mode = wire.Ready["mode"];
export type Reason = wire.Done["reason"];
export type ReplyOptions = wire.Options;
export type Submission = Omit<wire.Submit, "type">;
export type Status = Omit<wire.Status, "type">;
export type Listed = wire.Listed;
export type Piece = wire.Delta | wire.Reasoning;

/** The protocol counts code points, where `length` counts UTF-16 units. */
export function codePoints(text: string): number {
  return [...text].length;
}

export function fits(text: string, limits?: wire.Limits): boolean {
  const limit = limits?.message_chars ?? Infinity;
  return text.length <= limit || codePoints(text) <= limit;
}
