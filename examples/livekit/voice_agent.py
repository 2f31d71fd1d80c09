"""A LiveKit agent drafts its reply from the partial transcripts, while the caller still speaks."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from livekit.agents import Agent, AgentSession, ModelSettings, UserInputTranscribedEvent, llm
from scripted import ScriptedCall, SlowModel

import earlyfill


async def answer(request: earlyfill.Request) -> AsyncGenerator[llm.ChatChunk]:
    agent: VoiceAgent = request.state
    context = agent.context_before_turn()
    context.add_message(role="user", content=request.messages[-1].text)
    async with agent.model.chat(chat_ctx=context, tools=agent.model_tools) as chunks:
        async for chunk in chunks:
            yield chunk


class VoiceAgent(Agent):
    def __init__(self, speculator: earlyfill.Speculator, model: llm.LLM[Any]) -> None:
        super().__init__(instructions="Answer in one sentence.", llm=model)
        self.model, self._box = model, speculator.box(state=self)
        self._finals = ""  # a turn may have several final transcripts

    @property
    def model_tools(self) -> list[llm.Tool]:
        return llm.ToolContext(self.tools).flatten()

    def context_before_turn(self) -> llm.ChatContext:
        context = self.chat_ctx.copy()
        if _is_from_user(context):  # LiveKit may have added the turn by now
            context.items.pop()
        return context

    async def on_enter(self) -> None:
        self.session.on("user_input_transcribed", self._hear)

    async def on_exit(self) -> None:
        self.session.off("user_input_transcribed", self._hear)
        self._box.close()

    async def llm_node(
        self, chat_ctx: llm.ChatContext, tools: list[llm.Tool], model_settings: ModelSettings
    ) -> AsyncGenerator[Any]:
        if _is_from_user(chat_ctx):
            self._finals, text = "", chat_ctx.messages()[-1].text_content or ""
            chunks = self._box.submit(_words(text), history=self._history())
        else:
            chunks = Agent.default.llm_node(self, chat_ctx, tools, model_settings)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def _hear(self, event: UserInputTranscribedEvent) -> None:
        text = f"{self._finals} {event.transcript}"
        self._finals = text if event.is_final else self._finals
        self._box.update(_words(text), history=self._history())

    def _history(self) -> list[dict[str, str]]:
        """A draft is used only if this is the same at the submit."""
        turns = self.context_before_turn().messages()
        return [{"role": each.role, "content": each.text_content or ""} for each in turns]


def _is_from_user(context: llm.ChatContext) -> bool:
    return bool(context.items) and getattr(context.items[-1], "role", None) == "user"


def _words(transcript: str) -> str:
    return " ".join(re.findall(r"\w+(?:['.,:]\w+)*", transcript.lower()))


async def pause_ends_a_turn(_: earlyfill.Request, __: earlyfill.Typing) -> list[earlyfill.Ending]:
    """The default predictor knows typing. In speech, about one word in four ends the turn."""
    return [earlyfill.Ending("", 0.25)]


async def main() -> None:
    call, model, settings = ScriptedCall(), SlowModel(), earlyfill.Settings(mode="draft")
    session = AgentSession[None](
        stt=call,
        vad=None,
        turn_handling={"turn_detection": "stt", "preemptive_generation": {"enabled": False}},
    )
    replies: asyncio.Queue[str] = asyncio.Queue()

    @session.on("conversation_item_added")
    def note_reply(event: Any) -> None:
        if getattr(event.item, "role", None) == "assistant":
            replies.put_nowait(event.item.text_content)

    async with earlyfill.Speculator(settings, backend=answer, predictor=pause_ends_a_turn) as ours:
        await session.start(VoiceAgent(ours, model))
        for question in ("What is the capital of France?", "And of Spain?"):
            await call.say(question)
            ended = time.monotonic()
            reply = await replies.get()
            print(f"{reply} ({time.monotonic() - ended:.2f} s after the turn)", flush=True)
        await session.aclose()
    print(f"The model was asked: {model.asked}")


if __name__ == "__main__":
    asyncio.run(main())
