// Generated from earlyfill/protocol.py by `make protocol`. Don't edit it.

export const VERSION = 1;
export const MODES = ["off", "prefill", "draft"] as const;

export type Message = ClientMessage | ServerMessage;
export type ClientMessage = Hello | Input | Submit | Cancel | Delete | List;
export type ServerMessage =
  Ready | Status | Draft | Delta | Reasoning | Done | Conversations | Error;

export interface Hello {
  type: "hello";
  protocol: number;
  session?: string;
  token?: string;
  mode?: "off" | "prefill" | "draft";
  options?: Options;
  drafts?: boolean;
  model?: string;
  trial?: Trial;
  if_free?: boolean;
}
/**
 * These tell how a connection's replies are sampled. None leaves a choice to the server.
 */
export interface Options {
  max_tokens?: number;
  temperature?: number;
  top_p?: number;
  seed?: number;
  stop?: string | string[];
}
/**
 * A trial is a new conversation for a measurement. The server needs --allow-trials.
 */
export interface Trial {
  /**
   * @maxItems 2000
   */
  history?: string[];
  cold?: boolean;
}
export interface Input {
  type: "input";
  text: string;
  keep?: number;
  replaces?: string;
  reply_prefix?: string;
}
export interface Submit {
  type: "submit";
  id: string;
  text: string;
  replaces?: string;
  reply_prefix?: string;
  shown?: string;
}
export interface Cancel {
  type: "cancel";
  id: string;
  discard?: boolean;
}
export interface Delete {
  type: "delete";
}
export interface List {
  type: "list";
  id: string;
}
export interface Ready {
  type: "ready";
  protocol: number;
  session: string;
  mode: "off" | "prefill" | "draft";
  model: string;
  limits: Limits;
  history: Turn[];
  running?: Running;
  user?: string;
  can_list: boolean;
  drafts?: boolean;
  trials?: boolean;
}
export interface Limits {
  message_chars: number;
  context_tokens: number;
}
export interface Turn {
  id: string;
  text: string;
  reply: string;
  reason: "stop" | "length" | "cancelled";
  reasoning?: string;
}
export interface Running {
  id: string;
  text: string;
  replaces?: string;
}
export interface Status {
  type: "status";
  prefilled_tokens: number;
  prefilled_chars: number | null;
  rolled_back_tokens: number;
  drafted_tokens: number;
  debounce_ms: number;
}
/**
 * This replaces what a slot holds. With no reply and no reasoning, it empties the slot.
 */
export interface Draft {
  type: "draft";
  slot: number;
  keep: number;
  text: string;
  after: string;
  replaces: string | null;
  reply_prefix: string;
  reasoning: string;
  reply: string;
}
export interface Delta {
  type: "delta";
  id: string;
  text: string;
}
export interface Reasoning {
  type: "reasoning";
  id: string;
  text: string;
}
export interface Done {
  type: "done";
  id: string;
  text: string;
  reason: "stop" | "length" | "cancelled";
  stats: Stats;
}
/**
 * This tells what a turn cost. None stands for a figure that wasn't measured.
 */
export interface Stats {
  prompt_tokens: number | null;
  reused_tokens: number | null;
  drafted_tokens: number | null;
  adoption: ("whole" | "part" | "none") | null;
  output_tokens: number | null;
  speculative_tokens: number | null;
  wasted_tokens: number | null;
  queue_ms: number | null;
  prefill_ms: number | null;
  first_token_ms: number | null;
  dropped_turns: number;
}
export interface Conversations {
  type: "conversations";
  id: string;
  conversations: Listed[];
}
export interface Listed {
  session: string;
  title: string;
  updated: number | null;
}
export interface Error {
  type: "error";
  code: string;
  message: string;
  id?: string;
}
