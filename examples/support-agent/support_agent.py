"""A pydantic-ai agent as the backend. It looks orders up early, and refunds only at a submit."""

import asyncio
import sys
from collections.abc import AsyncGenerator

import uvicorn
from pydantic_ai import (
    Agent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
)
from scripted_model import scripted_model

import earlyfill

ORDERS = {"12345": "a red kettle, delivered on Monday", "777": "a desk lamp, not yet shipped"}
refunded: set[str] = set()

agent = Agent(
    sys.argv[1] if len(sys.argv) > 1 else scripted_model,
    deps_type=earlyfill.Request,
    instructions="You work in a shop's support. Use the tools, and answer in one sentence.",
)


@agent.tool_plain
async def look_up_order(number: str) -> str:
    """Say what an order holds, and where it is."""
    # It changes nothing, so it may run for text that is never sent.
    print(f"Looking up order {number}", flush=True)
    await asyncio.sleep(0.5)  # as a real order system would take
    if number not in ORDERS:
        return f"There is no order {number}."
    return f"Order {number} is {ORDERS[number]}{', and refunded' * (number in refunded)}."


@agent.tool
async def refund_order(context: RunContext[earlyfill.Request], number: str) -> str:
    """Pay an order back."""
    print(f"Ready to refund order {number}, if the message is sent", flush=True)
    await context.deps.submitted()  # if this text is never sent, the run is cancelled here
    # Checked after the wait, since the order may have changed during it. A real shop would also
    # check that it belongs to `context.deps.user`.
    if number not in ORDERS:
        return f"There is no order {number}."
    if number in refunded:  # as after Retry, which runs the message again without its first reply
        return f"Order {number} is refunded already, and won't be paid twice."
    refunded.add(number)
    print(f"Refunded order {number}", flush=True)
    return f"Order {number} is refunded."


async def support(request: earlyfill.Request) -> AsyncGenerator[str]:
    *earlier, question = request.messages
    history: list[ModelMessage] = [
        ModelRequest.user_text_prompt(each.text)
        if each.role == "user"
        else ModelResponse([TextPart(each.text)])
        for each in earlier
        if each.role != "system"
    ]
    separator = ""
    async with agent.run_stream_events(question.text, message_history=history, deps=request) as run:
        async for event in run:
            match event:
                case PartStartEvent(part=TextPart(content=text)):
                    yield separator + text
                    separator = "\n\n"  # a model may write before a tool call, and again after it
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    yield text


if __name__ == "__main__":
    settings = earlyfill.Settings(mode="draft", store="memory")
    uvicorn.run(earlyfill.create_app(settings, backend=support), port=8000)
