"""This module finds what precedes the person's first message in a request. Only that is saved."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

from pydantic_core import from_json, to_json

from ..proxy.envelopes import credentials_in
from ..proxy.shapes import LONG_START_CHARS, names_title
from ..wire.interface import Json, Wire, WireRequest
from ..wire.parts import as_objects

# Codex sends its own context as the user's. No other turn of the user's is ever saved.
_CONTEXT = re.compile(
    r"(?=.)(# AGENTS\.md instructions.*</INSTRUCTIONS>\s*)?"
    r"(<environment_context>.*</environment_context>)?",
    re.DOTALL,
)
_LEAST_KEY_CHARS = 8  # a shorter one is a placeholder, such as "none"
_DATE_FORMATS = (
    *("{0:%a %b %d %Y}", "{0:%A, %B} {0.day}, {0.year}", "{0:%A, %B %d, %Y}", "{0:%A %Y-%m-%d}"),
    *("{0:%Y-%m-%d}", "{0:%Y/%m/%d}", "{0.month}/{0.day}/{0.year}", "{0:%d/%m/%Y}"),
    *("{0:%B} {0.day}, {0.year}", "{0:%b} {0.day}, {0.year}", "{0.day} {0:%B %Y}"),
)


def leading_texts(request: WireRequest) -> list[str]:
    """Return the text of each turn before the person's first message."""
    texts = []
    for each in request.messages[:-1]:
        is_context = each.role == "user" and _CONTEXT.fullmatch(each.text)
        if not (each.role in ("system", "developer") or is_context):
            break
        texts.append(each.text)
    return texts


def may_be_for_title(request: WireRequest) -> bool:
    """Such a request may have the task in its instructions, and a fixed text as its message."""
    is_short = sum(map(len, leading_texts(request))) < LONG_START_CHARS
    return (all if request.tools else any)((is_short, names_title(request)))


def prefix_of(request: WireRequest, quotes: Sequence[re.Pattern[str]], saved: Json) -> Json:
    """Return a body with the model, tools and instructions, and a blank turn after them.

    It ends at a key or a quote. What an earlier launch has `saved` is no quote, though it may have
    the same words.
    """
    wire, texts = request.wire, leading_texts(request)
    known = [wire.text_of(each) for each in wire.turns(saved)]
    keys = (value.rpartition(" ")[2] for _, value in credentials_in(request.envelope))
    secrets = [re.compile(re.escape(each)) for each in keys if len(each) >= _LEAST_KEY_CHARS]
    turns: list[Json] = []
    for at, (text, turn) in enumerate(zip(texts, wire.turns(request.body), strict=False)):
        before = known[at] if at < len(known) else ""
        # Before several messages, a further system message may sum up an earlier conversation.
        is_further = turns and text != before and not _CONTEXT.fullmatch(text)
        if is_further and len(request.messages) > len(texts) + 1:
            break
        found = [each.search(text) for each in secrets]
        found += (each.search(text) for each in quotes if not _is_old(each, text, before))
        end = min((each.start() for each in found if each), default=len(text))
        bare: Json = {name: turn[name] for name in ("type", "role", "content") if name in turn}
        turns.append(wire.with_text(bare, text[:end]))
        if end < len(text):
            break
    body = {name: request.body[name] for name in wire.prompt_fields if name in request.body}
    if "tools" in body:
        old = as_objects(saved.get("tools"))
        body["tools"] = [
            each
            for each in as_objects(body["tools"])
            if _keeps(wire, each, secrets if each in old else [*secrets, *quotes])
        ]
    return wire.with_turns(body, [*turns, wire.blank_turn()])


def setup_of(request: WireRequest) -> Json:
    """Return a body with no text at all, which is enough to load the request's model."""
    fields = (name for name in ("model", "options", "keep_alive", "shift") if name in request.body)
    body: Json = {name: request.body[name] for name in fields}
    return request.wire.with_turns(body, [request.wire.blank_turn()])


def as_of_today(body: Json, saved_at: datetime) -> Json:
    """Put today's date wherever the day of the saving stands, by the local clock and by UTC."""
    now, todays = datetime.now(UTC), dict[str, str]()
    for zone in (UTC, None):
        days = saved_at.astimezone(zone), now.astimezone(zone)
        todays |= {each.format(days[0]): each.format(days[1]) for each in _DATE_FORMATS}
    dates = "|".join(map(re.escape, sorted(todays, key=len, reverse=True)))
    text = re.sub(rf"(?<!\d)({dates})(?!\d)", lambda date: todays[date[0]], to_json(body).decode())
    dated: Json = from_json(text)
    return dated | {name: body[name] for name in ["model"] if name in body}  # it may end in a date


def _is_old(quote: re.Pattern[str], text: str, saved: str) -> bool:
    return len(quote.findall(text)) <= len(quote.findall(saved))


def _keeps(wire: Wire, tool: Json, private: Sequence[re.Pattern[str]]) -> bool:
    """A tool that the service runs itself can't be sent early, and may hold a credential."""
    text = to_json(tool).decode()
    return wire.is_safe_early({"tools": [tool]}) and not any(each.search(text) for each in private)
