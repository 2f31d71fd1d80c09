"""This module finds what precedes the person's first message in a request. Only that is saved."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from pydantic_core import from_json, to_json

from ..proxy.envelopes import credentials_in
from ..wire.interface import Json, Wire, WireRequest
from ..wire.parts import as_objects

# Codex sends its own context as the user's. No other turn of the user's is ever saved.
_CONTEXT = re.compile(
    r"(# AGENTS\.md instructions for .*</INSTRUCTIONS>\n)?"
    r"<environment_context>.*</environment_context>",
    re.DOTALL,
)
_QUOTED_CHARS = 8, 32  # a shorter text would be found in any instructions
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


def prefix_of(request: WireRequest, asked: Iterable[str], saved: Sequence[str]) -> Json:
    """Return a body with the model, tools and instructions, and a blank turn after them.

    It ends where it quotes a key, a later turn, or what other requests have `asked`. What an
    earlier launch has `saved` is no quote, though it may have the same words.
    """
    wire, texts = request.wire, leading_texts(request)
    said = [each.text for each in request.messages[len(texts) :]]
    keys = [value.rpartition(" ")[2] for _, value in credentials_in(request.envelope)]
    quotes = _openings({*said, *asked})
    private = [*_openings(keys), *(q for q in quotes if not any(q in each for each in saved))]
    turns: list[Json] = []
    for text, turn in zip(texts, wire.turns(request.body), strict=False):
        # A resumed conversation may have its summary in a system message of its own.
        if len(said) > 1 and turns and text not in saved and not _CONTEXT.fullmatch(text):
            break
        end = min((at for each in private if (at := text.find(each)) >= 0), default=len(text))
        bare: Json = {name: turn[name] for name in ("type", "role", "content") if name in turn}
        turns.append(wire.with_text(bare, text[:end]))
        if end < len(text):
            break
    body = {name: request.body[name] for name in wire.prompt_fields if name in request.body}
    if "tools" in body:
        body["tools"] = [each for each in as_objects(body["tools"]) if _keeps(wire, each, private)]
    return wire.with_turns(body, [*turns, wire.blank_turn()])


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


def _openings(texts: Iterable[str]) -> list[str]:
    openings = (each.strip()[: _QUOTED_CHARS[1]] for each in texts)
    return [each for each in openings if len(each) >= _QUOTED_CHARS[0]]


def _keeps(wire: Wire, tool: Json, private: Sequence[str]) -> bool:
    """A tool that the service runs itself can't be sent early, and may hold a credential."""
    text = to_json(tool)
    is_private = any(to_json(each)[1:-1] in text for each in private)
    return wire.is_safe_early({"tools": [tool]}) and not is_private
