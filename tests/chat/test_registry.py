import asyncio
import math

from benchmarks.clock import run_on_fake_clock
from earlyfill import Finish, Settings, Speculator, Text
from earlyfill.backends.interface import Backend, BackendInfo, Session
from earlyfill.chat.hooks import Hooks
from earlyfill.chat.registry import LINGER_SECONDS, ConversationRegistry
from earlyfill.chat.services import Services
from earlyfill.chat.socket.chat import Chat
from earlyfill.chat.stores.memory import MemoryStore
from earlyfill.metrics import Metrics
from earlyfill.protocol import Hello, Submit


class SlowBackend(Session, Backend):
    """Its own session, whose reply takes longer than a conversation lingers."""

    info = BackendInfo("slow", 100)
    open_sessions, metrics = 0, Metrics()

    def open(self, owner, report):
        self.open_sessions += 1
        return self

    async def generate(self, request, control):
        await asyncio.sleep(2 * LINGER_SECONDS)
        control.emit(Text("late"))
        return Finish()

    def close(self, erase):
        self.open_sessions -= 1


def test_a_left_conversation_finishes_its_reply_frees_its_cache_and_can_be_resumed():
    async def scenario():
        backend, received = SlowBackend(), []
        registry = ConversationRegistry(
            Services(Speculator(backend=backend), MemoryStore(math.inf), Hooks(Settings()))
        )
        chat = Chat(registry, received.append, Hello(protocol=1), None, None)
        await chat.join()
        session = received[0].session
        chat.submit(Submit(id="1", text="why"))
        chat.leave()
        await asyncio.sleep(1.5 * LINGER_SECONDS)
        assert backend.open_sessions == 1
        await asyncio.sleep(LINGER_SECONDS)
        assert backend.open_sessions == 0

        await chat.join(Hello(protocol=1, session=session))
        assert [turn.reply for turn in received[-1].history] == ["late"]
        chat.leave()
        await chat.join(Hello(protocol=1, session=session))
        await asyncio.sleep(10 * LINGER_SECONDS)
        assert backend.open_sessions == 1  # coming back called off the expiry

    run_on_fake_clock(scenario())
