"""An ordinary Gradio chat. For earlyfill it has a base URL, a tag, and an id for its box."""

from collections.abc import Iterator
from typing import Any

import gradio
from openai import OpenAI

EARLYFILL = "http://127.0.0.1:8000"
TAG = f'<script async src="{EARLYFILL}/earlyfill-attach.js" data-selector="#chat-input"></script>'

client = OpenAI(base_url=f"{EARLYFILL}/v1", api_key="none")
model = client.models.list().data[0].id


def respond(message: str, history: list[Any]) -> Iterator[str]:
    messages: list[Any] = [*history, {"role": "user", "content": message}]
    reply = ""
    for chunk in client.chat.completions.create(model=model, messages=messages, stream=True):
        reply += chunk.choices[0].delta.content or ""
        yield reply


box = gradio.Textbox(elem_id="chat-input", show_label=False, submit_btn=True, stop_btn=True)
chat = gradio.ChatInterface(respond, textbox=box, analytics_enabled=False)
chat.launch(server_port=7860, head=TAG)
