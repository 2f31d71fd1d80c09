import asyncio
import math

from earlyfill import Settings
from earlyfill.backends.interface import Outcome
from earlyfill.conversation.client_state import ClientState
from earlyfill.conversation.hooks import Hooks
from earlyfill.conversation.preferences import Preferences
from earlyfill.conversation.registry import LINGER_SECONDS, ConversationRegistry
from earlyfill.conversation.services import Services
from earlyfill.conversation.stores.memory import MemoryStore
from earlyfill.metrics import Metrics
from earlyfill.protocol import Hello, Stats, Submit
from tests.support.clock import run_on_fake_clock


class SlowBackend:
    """Its own slot, whose reply takes longer than a conversation lingers."""

    model = "slow"
    context_tokens = 100
    open_slots = 0

    def open(self, owner, report):
        self.open_slots += 1
        return self

    async def reply(self, chat, sampling, write, cancel):
        await asyncio.sleep(2 * LINGER_SECONDS)
        write("late")
        return Outcome("stop", Stats())

    def forget_unsent(self):
        pass

    def close(self, erase):
        self.open_slots -= 1


def test_a_left_conversation_finishes_its_reply_frees_its_cache_and_can_be_resumed():
    async def scenario():
        backend, received = SlowBackend(), []
        directory = ConversationRegistry(
            Services(Settings(), backend, MemoryStore(math.inf), Metrics(), Hooks(Settings()))
        )
        peer = ClientState(received.append, Preferences.negotiate(Hello(protocol=1), Settings()))
        conversation = await directory.join(peer, None)
        conversation.submit(peer, Submit(id="1", text="why"))
        directory.leave(peer, conversation)
        await asyncio.sleep(1.5 * LINGER_SECONDS)
        assert backend.open_slots == 1
        await asyncio.sleep(LINGER_SECONDS)
        assert backend.open_slots == 0

        resumed = await directory.join(peer, conversation.session)
        assert [turn.reply for turn in received[-1].history] == ["late"]
        directory.leave(peer, resumed)
        await directory.join(peer, conversation.session)
        await asyncio.sleep(10 * LINGER_SECONDS)
        assert backend.open_slots == 1  # coming back called off the expiry

    run_on_fake_clock(scenario())
