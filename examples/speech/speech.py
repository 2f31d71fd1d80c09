"""Answers speech, and sends the recogniser's partial transcripts as hints.

Each line of the standard input is the transcript so far. An empty line ends the utterance.
"""

import re
import sys
from contextlib import suppress
from typing import Any

from openai import APIError, OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
model = client.models.list().data[0].id
history: list[dict[str, str]] = []


def request_for(transcript: str) -> dict[str, Any]:
    # A final transcript often differs from the last partial one only in case and punctuation.
    words = " ".join(re.findall(r"\w+(?:['.,:]\w+)*", transcript.lower()))
    return {"model": model, "messages": [*history, {"role": "user", "content": words}]}


heard = ""
for line in sys.stdin:
    if line.strip():
        heard = line
        with suppress(APIError):  # a lost hint costs only time
            client.post(
                "/chat/hints", body=request_for(heard), cast_to=str, options={"max_retries": 0}
            )
    elif heard:
        request, heard = request_for(heard), ""
        answer = client.chat.completions.with_raw_response.create(**request)
        reply = answer.parse().choices[0].message.content
        print(f"[{answer.headers['x-earlyfill']}] {reply}", flush=True)
        history += [request["messages"][-1], {"role": "assistant", "content": reply}]
