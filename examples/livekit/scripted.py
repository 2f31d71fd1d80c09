"""These stand in for a speech recogniser and a model, so that the example needs no account."""

import asyncio
from typing import Any

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, LanguageCode, llm, stt

_WORD_SECONDS, _SILENCE_SECONDS, _MODEL_SECONDS = 0.2, 0.9, 1


class ScriptedCall(stt.STT[Any]):
    def __init__(self) -> None:
        super().__init__(capabilities=stt.STTCapabilities(streaming=True, interim_results=True))
        self.events: asyncio.Queue[stt.SpeechEvent] = asyncio.Queue()

    async def say(self, sentence: str) -> None:
        """Report it as a recogniser does: word by word, and after a silence with its marks."""
        kinds, words = stt.SpeechEventType, sentence.lower().rstrip("?.").split()
        self._report(kinds.START_OF_SPEECH)
        for count in range(1, len(words) + 1):
            await asyncio.sleep(_WORD_SECONDS)
            self._report(kinds.INTERIM_TRANSCRIPT, " ".join(words[:count]))
        await asyncio.sleep(_SILENCE_SECONDS)
        self._report(kinds.FINAL_TRANSCRIPT, sentence)
        self._report(kinds.END_OF_SPEECH)

    def stream(self, **_: Any) -> stt.RecognizeStream:
        return _Transcripts(stt=self, conn_options=DEFAULT_API_CONNECT_OPTIONS)

    async def _recognize_impl(self, *_: Any, **__: Any) -> stt.SpeechEvent:
        raise NotImplementedError("This recogniser only streams.")

    def _report(self, kind: stt.SpeechEventType, *texts: str) -> None:
        heard = [stt.SpeechData(language=LanguageCode("en"), text=text) for text in texts]
        self.events.put_nowait(stt.SpeechEvent(type=kind, alternatives=heard))


class _Transcripts(stt.RecognizeStream):
    async def _run(self) -> None:
        assert isinstance(self._stt, ScriptedCall)
        while True:
            self._event_ch.send_nowait(await self._stt.events.get())


class SlowModel(llm.LLM[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.asked: list[str] = []

    def chat(self, *, chat_ctx: llm.ChatContext, **_: Any) -> llm.LLMStream:
        self.asked.append(chat_ctx.messages()[-1].text_content or "")
        return _Reply(self, chat_ctx=chat_ctx, tools=[], conn_options=DEFAULT_API_CONNECT_OPTIONS)


class _Reply(llm.LLMStream):
    async def _run(self) -> None:
        await asyncio.sleep(_MODEL_SECONDS)
        questions = [each.text_content for each in self.chat_ctx.messages() if each.role == "user"]
        delta = llm.ChoiceDelta(content=f"Question {len(questions)} was: {questions[-1]}")
        self._event_ch.send_nowait(llm.ChatChunk(id="reply", delta=delta))
