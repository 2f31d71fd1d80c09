"""Makes every reply a JSON object, by writing its start for the model and stopping at its end."""

import asyncio
import json

import uvicorn

import earlyfill

QUESTIONS = ("What is the capital of France?", "Which planet is the largest?")


async def main() -> None:
    settings = earlyfill.Settings(
        store="memory",
        system='Reply with JSON of the form {"answer": "..."}.',
        reply_prefix='{"answer": "',
    )
    config = uvicorn.Config(earlyfill.create_app(settings), port=0, log_level="warning")
    server = uvicorn.Server(config)
    listener = config.bind_socket()
    listener.listen()
    serving = asyncio.create_task(server.serve([listener]))

    url = f"ws://127.0.0.1:{listener.getsockname()[1]}/ws"
    # A prefix steers the model and guarantees nothing, so end the string where it could go wrong.
    options = earlyfill.Options(temperature=0, max_tokens=40, stop=['"', "\\", "\n"])
    for question in QUESTIONS:
        async with earlyfill.connect(url, options=options, proxy=None) as chat:
            done = await (await chat.submit(question)).done()
            print(json.dumps({"question": question, **json.loads(done.text + '"}', strict=False)}))

    server.should_exit = True
    await serving


if __name__ == "__main__":
    asyncio.run(main())
