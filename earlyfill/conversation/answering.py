"""A submitted message's way to a finished turn: the hooks, the prompt, and the model."""

from ..backends.interface import Slot
from ..core.request import with_context
from ..errors import EarlyfillError
from .history import History
from .hooks import Hooks
from .reply import Reply
from .retrieval import Retrieval
from .stores.interface import StoredTurn
from .truncation import fitted, halved, turns_in


async def answer(
    reply: Reply, retrieval: Retrieval | None, history: History, slot: Slot, hooks: Hooks
) -> StoredTurn:
    """`retrieval` is what was asked of the context hook during the typing."""
    text, context = reply.submit.text, ""
    if hooks.check_submit:
        await hooks.check(history.event(reply.position, text))
    if hooks.context:
        context = await (retrieval or Retrieval(hooks)).exact(history.event(reply.position, text))
    chat = history.chat(reply.system, reply.position, with_context(context, text))
    chat = await fitted(slot, chat, reply.sampling, submitted=True)
    while True:
        try:
            outcome = await slot.reply(chat, reply.sampling, reply.write, reply.cancel)
            return reply.finish(outcome, context, dropped_turns=reply.position - turns_in(chat))
        except EarlyfillError as error:
            if error.code == "too_long" and turns_in(chat):
                chat = halved(chat)  # a remote engine's count was only estimated
            elif error.code == "too_long" and len(context) > len(text):
                advice = "The documents for this message are too long for the model."
                raise EarlyfillError("context_error", advice) from None
            else:
                raise
