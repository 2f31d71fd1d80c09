"""An ordinary Gradio chat. For earlyfill it has a base URL, a tag, and an id for its box."""

import html
from collections.abc import Iterator
from functools import cache
from typing import Any

import gradio
from openai import APIError, OpenAI

EARLYFILL = "http://127.0.0.1:8000"
TAG = f'<script async src="{EARLYFILL}/earlyfill-attach.js" data-selector="#chat-input"></script>'

client = OpenAI(base_url=f"{EARLYFILL}/v1", api_key="none")


@cache
def model() -> str:
    """Ask only at the first message, since earlyfill may still be starting."""
    return client.models.list().data[0].id


def respond(message: str, history: list[Any]) -> Iterator[str]:
    messages: list[Any] = [*history, {"role": "user", "content": message}]
    reply = ""
    try:
        for chunk in client.chat.completions.create(model=model(), messages=messages, stream=True):
            reply += chunk.choices[0].delta.content or ""
            yield reply
    except APIError as error:
        problem = f"No reply from earlyfill at {EARLYFILL}. Is it running? {error.message}"
        raise gradio.Error(html.escape(problem), print_exception=False) from None


box = gradio.Textbox(elem_id="chat-input", show_label=False, submit_btn=True, stop_btn=True)
chat = gradio.ChatInterface(respond, textbox=box, analytics_enabled=False)
chat.launch(server_port=7860, head=TAG)
