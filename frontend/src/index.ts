export { type Attachment, splitFiles } from "./client/attachments.js";
export { bindTextarea } from "./client/bind.js";
export { Chat, type ChatEvents, type ChatOptions } from "./client/chat.js";
export { ChatError } from "./client/error.js";
export type { State } from "./client/link.js";
export type { Listed, Mode, ReplyOptions, Stats, Status } from "./client/protocol.js";
export type { Timings, Turn } from "./client/turn.js";
