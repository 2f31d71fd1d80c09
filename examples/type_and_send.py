"""Type a question key by key, then stream the reply. Start `earlyfill serve` first."""

import asyncio
import sys

import earlyfill

QUESTION = "What is the capital of France?"


async def main(url: str = "ws://127.0.0.1:8000/ws") -> None:
    async with earlyfill.connect(url) as chat:
        for length in range(1, len(QUESTION) + 1):
            await chat.input(QUESTION[:length])  # the server works while we type
            await asyncio.sleep(0.1)

        reply = await chat.submit(QUESTION)
        async for piece in reply:
            print(piece, end="", flush=True)

        stats = (await reply.done()).stats
        print(f"\n{stats.reused_tokens} of {stats.prompt_tokens} prompt tokens were cached.")
        print(f"The first text took {stats.first_token_ms} ms.")


try:
    asyncio.run(main(*sys.argv[1:]))
except ConnectionRefusedError:
    sys.exit("No server is listening. Start `earlyfill serve` first.")
