"""Answers speech, and sends the recogniser's partial transcripts as hints.

Each line of the standard input is the transcript so far. An empty line ends the utterance.
"""

import sys
from contextlib import suppress
from typing import Any

from openai import APIError, OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
model = client.models.list().data[0].id
history: list[dict[str, str]] = []


def request_for(transcript: str) -> dict[str, Any]:
    return {"model": model, "messages": [*history, {"role": "user", "content": transcript}]}


def only_tidies(new: str, old: str) -> bool:
    """A final transcript often just adds capitals and a closing mark to the last partial one."""
    before = old.split()
    for words in (new.split(), new.rstrip(".?。？।").split()):
        pairs = zip(words, before, strict=False)
        # Only a first letter may change, since "US" is not "us".
        if len(words) == len(before) and all(a in (b, b[0].upper() + b[1:]) for a, b in pairs):
            return True
    return False


heard = ""
for line in map(str.strip, sys.stdin):
    if line:
        heard = heard if only_tidies(line, heard) else line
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
