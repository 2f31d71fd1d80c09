"""Stands in for a model, so that the example runs without a key. It follows three fixed rules."""

import asyncio
import json
import re
from collections.abc import AsyncIterator

from pydantic_ai import ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel


async def _answer(
    messages: list[ModelMessage], _: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    await asyncio.sleep(0.3)  # as a hosted model would take
    match messages[-1].parts[-1]:
        case ToolReturnPart(content=result):
            yield str(result)
        case UserPromptPart(content=str(text)) if number := re.search(r"\d+", text):
            tool = "refund_order" if "refund" in text.lower() else "look_up_order"
            yield {0: DeltaToolCall(tool, json.dumps({"number": number[0]}))}
        case _:
            yield "Which order is it about? Try 12345 or 777."


scripted_model = FunctionModel(stream_function=_answer)
