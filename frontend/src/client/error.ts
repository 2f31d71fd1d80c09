/** `code` is one of the protocol's, or `cancelled`, `closed` or `conversation_lost`. */
export class ChatError extends Error {
  override readonly name = "ChatError";

  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}
