/** The messages of protocol version 1. docs/protocol.md says what they mean. */

export const MODES = ["off", "prefill", "draft"] as const;
export type Mode = (typeof MODES)[number];
export type Reason = "stop" | "length" | "cancelled";

export interface ReplyOptions {
  max_tokens?: number;
  temperature?: number;
  top_p?: number;
  seed?: number;
  stop?: string | string[];
}

export interface Hello {
  type: "hello";
  protocol: 1;
  session?: string;
  token?: string;
  mode?: Mode;
  options?: ReplyOptions;
}

export interface Submission {
  id: string;
  text: string;
  replaces?: string;
}

export type ClientMessage =
  | Hello
  | { type: "input"; text: string; keep: number; replaces?: string }
  | ({ type: "submit" } & Submission)
  | { type: "cancel"; id: string }
  | { type: "delete" };

export interface Ready {
  type: "ready";
  session: string;
  mode: Mode;
  model: string;
  limits: { message_chars: number; context_tokens: number };
  history: { id: string; text: string; reply: string; reason: Reason }[];
  running?: Submission;
}

export interface Status {
  prefilled_tokens: number;
  prefilled_chars: number | null;
  rolled_back_tokens: number;
  drafted_tokens: number;
  debounce_ms: number;
}

export interface Stats {
  prompt_tokens: number | null;
  reused_tokens: number | null;
  drafted_tokens: number | null;
  adoption: "whole" | "part" | "none" | null;
  output_tokens: number | null;
  speculative_tokens: number | null;
  wasted_tokens: number | null;
  queue_ms: number | null;
  prefill_ms: number | null;
  first_token_ms: number | null;
  dropped_turns: number;
}

export interface Done {
  type: "done";
  id: string;
  text: string;
  reason: Reason;
  stats: Stats;
}

export interface Piece {
  type: "delta" | "reasoning";
  id: string;
  text: string;
}

export type ServerMessage =
  | Ready
  | ({ type: "status" } & Status)
  | Piece
  | Done
  | { type: "error"; code: string; message: string; id?: string };

/** The protocol counts code points, where `length` counts UTF-16 units. */
export function codePoints(text: string): number {
  return [...text].length;
}
