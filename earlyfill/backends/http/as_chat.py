"""llama-server renders only chat completions. This spells another API's request as it would.

It follows that server's own conversion as far as the prompt goes. A mistake here changes no reply:
what was rendered is then not reused, and such warm-ups pause.
"""

from pydantic_core import to_json

from ...wire import CHAT_COMPLETIONS, MESSAGES, RESPONSES
from ...wire.interface import Json, Wire
from ...wire.parts import as_object, as_objects, is_text, without


def as_chat(wire: Wire, body: Json) -> Json | None:
    """Return None if the prompt may have more than text."""
    if wire is CHAT_COMPLETIONS:
        return body
    convert = {RESPONSES.path: _from_responses, MESSAGES.path: _from_messages}.get(wire.path)
    try:
        return convert and {name: value for name, value in convert(body).items() if value}
    except (KeyError, TypeError):
        return None


def _from_responses(body: Json) -> Json:
    messages: list[Json] = []
    for item in RESPONSES.turns(body):
        role, kind = RESPONSES.role_of(item), item.get("type")
        if role == "tool":
            output = item["output"] if isinstance(item["output"], str) else _texts(item["output"])
            messages.append({"role": "tool", "content": output, "tool_call_id": item["call_id"]})
            continue
        if role != "assistant" or not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        if kind == "function_call":
            call = _call(item["call_id"], item["name"], item["arguments"])
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "reasoning":
            messages[-1]["reasoning_content"] = "".join(_strings(item["content"][:1]))
        else:
            messages[-1]["content"] += _texts(item["content"])
    functions = (each for each in as_objects(body.get("tools")) if each.get("type") == "function")
    return without(("input", "instructions", "reasoning", "text"), body) | {
        "messages": messages,
        "tools": [
            _tool(without(["type"], f) | {"strict": f.get("strict", True)}) for f in functions
        ],
        "reasoning_effort": as_object(body.get("reasoning")).get("effort"),
    }


def _from_messages(body: Json) -> Json:
    messages = [{"role": "system", "content": "".join(_strings(body.get("system") or ""))}]
    messages *= body.get("system") is not None
    for turn in body["messages"]:
        messages += [turn] if isinstance(turn["content"], str) else _split_blocks(turn)
    tools = [
        _tool(
            {"name": each["name"], "description": each.get("description", "")}
            | {"parameters": each.get("input_schema", {})}
        )
        | {name: each[name] for name in ["defer_loading"] if name in each}
        for each in as_objects(body.get("tools"))
    ]
    return {name: body.get(name) for name in ("model", "chat_template_kwargs")} | {
        "messages": messages,
        "tools": tools,
        "reasoning_effort": as_object(body.get("output_config")).get("effort"),
    }


def _split_blocks(turn: Json) -> list[Json]:
    """Return the turn's own message, and then one for each tool's result."""
    own: Json = {}
    results: list[Json] = []
    for block in turn["content"]:
        if block["type"] == "tool_result":
            text = "".join(_strings(block.get("content") or ""))
            results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": text})
        elif block["type"] == "tool_use":
            call = _call(block["id"], block["name"], to_json(block["input"]).decode())
            own.setdefault("tool_calls", []).append(call)
        elif block["type"] == "thinking":
            own["reasoning_content"] = own.get("reasoning_content", "") + block["thinking"]
        else:
            own.setdefault("content", []).extend(_texts([block]))
    return [{"role": turn["role"], "content": ""} | own] * bool(own) + results


def _strings(content: str | list[Json]) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not all(map(is_text, content)):
        raise TypeError
    return [each["text"] for each in content]


def _texts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": each} for each in _strings(content)]


def _tool(function: Json) -> Json:
    return {"type": "function", "function": function}


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, **_tool({"name": name, "arguments": arguments})}
