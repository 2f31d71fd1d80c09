"""This is a terminal agent in miniature. It sends each line, after long instructions and a tool.

Its argument names the model. The line `/login` asks for a password, which goes nowhere.
The instructions are in AGENTS.md. With a further argument, it resumes its last session.
"""

import getpass
import json
import os
import sys
from datetime import date
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

_TOOL = {"name": "read", "description": "Read a file.", "parameters": {"type": "object"}}


def ask(messages: list[dict[str, str]]) -> str:
    url, reply = urlsplit(os.environ["OPENAI_BASE_URL"]), ""
    body = {"model": sys.argv[1], "messages": messages, "stream": True, "max_tokens": 8}
    body["stream_options"] = {"include_usage": True}
    body["tools"] = [{"type": "function", "function": _TOOL}]
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"}
    connection = HTTPConnection(url.netloc)
    connection.request("POST", f"{url.path}/chat/completions", json.dumps(body), headers)
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                print(text := choice["delta"].get("content") or "", end="", flush=True)
                reply += text
    return reply


def main() -> None:
    instructions = f"{Path('AGENTS.md').read_text()}\nToday is {date.today()}."
    messages = [{"role": "system", "content": instructions}]
    session = Path("session.json")
    messages += json.loads(session.read_text()) if sys.argv[2:] else []
    while (line := input("\nagent> ")) != "/quit":
        if line == "/login":
            getpass.getpass()
        else:
            messages.append({"role": "user", "content": line})
            messages.append({"role": "assistant", "content": ask(messages)})
            session.write_text(json.dumps(messages[1:]))


if __name__ == "__main__":
    main()
