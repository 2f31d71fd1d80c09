"""This module starts a llama-server of our own on loopback."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .loopback import find_program, free_port, running

# This is ChatML with the tools after the system prompt. SmolLM2's own template takes no tools.
TOOLS_TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>\
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\
</tool_call>{% endfor %}{% if loop.first and tools %}

You may call these tools:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class LlamaServer(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def start_llama_server(gguf: Path | None, *flags: str, port: int = 0) -> Iterator[LlamaServer]:
    """Run llama-server on a GGUF file, or as a router if no file is given."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    command = [find_program("llama-server"), *(["--model", str(gguf)] if gguf else []), *flags]
    with running(
        [*command, "--host", "127.0.0.1", "--port", str(port)], f"{url}/health"
    ) as process:
        yield LlamaServer(url, process)


def widen(gguf: Path, target: Path) -> Path:
    """Convert a GGUF file to float32, which is far faster without vector instructions."""
    command = [find_program("llama-quantize"), str(gguf), str(target), "f32"]
    subprocess.run(command, check=True, capture_output=True)
    return target
