/** `code` is one of the protocol's, or `closed`, `conversation_changed` or `conversation_lost`. */
export class ChatError extends Error {
  override readonly name = "ChatError";

  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}
