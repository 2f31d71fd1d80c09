"""This module finds what precedes the person's first message in a request. Only that is saved."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import takewhile

from pydantic_core import from_json, to_json

from ..wire.interface import Json, Wire, WireRequest
from ..wire.parts import as_objects
from .envelopes import credentials_in
from .shapes import LONG_START_CHARS, leading_texts, names_title

# Other reminders of Claude Code's follow from the message, as for a file that it mentions.
_FIXED_REMINDER = re.compile(r"CLAUDE\.md|claudeMd|gitStatus|Attribution for|skills are available")
_REMINDER_HEAD_CHARS, _ROOT_CHARS = 400, 3
_LEAST_KEY_CHARS = 8  # a shorter one is a placeholder, such as "none"
_DATE_FORMATS = (
    *("{0:%a %b %d %Y}", "{0:%A, %B} {0.day}, {0.year}", "{0:%A, %B %d, %Y}", "{0:%A %Y-%m-%d}"),
    *("{0:%Y-%m-%d}", "{0:%Y/%m/%d}", "{0.month}/{0.day}/{0.year}", "{0:%d/%m/%Y}"),
    *("{0:%B} {0.day}, {0.year}", "{0:%b} {0.day}, {0.year}", "{0.day} {0:%B %Y}"),
)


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
    secrets = [re.compile(re.escape(each)) for each in keys_in(request)]
    turns, blank = list[Json](), wire.blank_turn()

    def end_of(text: str, before: str) -> int:
        found = [each.search(text) for each in secrets]
        found += (each.search(text) for each in quotes if not _is_old(each, text, before))
        return min((each.start() for each in found if each), default=len(text))

    known_context = "".join(text for each in wire.turns(saved) for text in wire.context_of(each))

    def is_fixed(text: str) -> bool:
        is_known = _FIXED_REMINDER.search(text, 0, _REMINDER_HEAD_CHARS)
        return bool(is_known) and end_of(text, known_context) == len(text)

    for at, (text, turn) in enumerate(zip(texts, wire.turns(request.body), strict=False)):
        before = known[at] if at < len(known) else ""
        # Before several messages, a further system message may sum up an earlier conversation.
        is_further = turns and text != before and _instructs(wire, turn)
        if is_further and len(request.messages) > len(texts) + 1:
            break
        end = end_of(text, before)
        bare: Json = {name: turn[name] for name in ("type", "role", "content") if name in turn}
        turns.append(wire.with_text(bare, text[:end]))
        if end < len(text):
            break
    else:
        first = wire.turns(request.body)[len(texts) :][:1]
        context = takewhile(is_fixed, wire.context_of(first[0]) if first else ())
        if parts := [{"type": "text", "text": each} for each in context]:
            blank |= {"content": [*parts, {"type": "text", "text": ""}]}
    body = {name: request.body[name] for name in wire.prompt_fields if name in request.body}
    if "tools" in body:
        known_tools = as_objects(saved.get("tools"))
        body["tools"] = [
            each
            for each in as_objects(body["tools"])
            if _keeps(wire, each, secrets if each in known_tools else [*secrets, *quotes])
        ]
    return wire.with_turns(body, [*turns, blank])


def keys_in(request: WireRequest, *others: str) -> list[str]:
    keys = (value.rpartition(" ")[2] for _, value in credentials_in(request.envelope))
    return [each for each in (*keys, *others) if len(each) >= _LEAST_KEY_CHARS]


def said_in(request: WireRequest) -> list[str]:
    later = request.messages[len(leading_texts(request)) :]
    return [each.text for each in later if each.role == "user"]


def moved(wire: Wire, body: Json, folder: str, to: str) -> Json:
    """Return what a prefix from one folder is likely to be in another."""
    kept = takewhile(lambda turn: _instructs(wire, turn), wire.turns(body))
    text = to_json(wire.with_turns(body, [*kept, wire.blank_turn()])).decode()
    if len(folder) > _ROOT_CHARS:
        for old, new in zip(_spellings(folder), _spellings(to), strict=True):
            text = new.join(re.split(rf"(?<![\w\\]){re.escape(old)}(?![\w-])", text))
    guess: Json = from_json(text)
    return guess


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


def _spellings(folder: str) -> tuple[str, str]:
    """Return it as JSON has it, and as agents name a folder of their own after it."""
    return to_json(folder)[1:-1].decode(), re.sub(r"[\W_]", "-", folder)


def _instructs(wire: Wire, turn: Json) -> bool:
    return wire.role_of(turn) in ("system", "developer")


def _is_old(quote: re.Pattern[str], text: str, saved: str) -> bool:
    return len(quote.findall(text)) <= len(quote.findall(saved))


def _keeps(wire: Wire, tool: Json, private: Sequence[re.Pattern[str]]) -> bool:
    """A tool that the service runs itself can't be sent early, and may hold a credential."""
    text = to_json(tool).decode()
    return wire.is_safe_early({"tools": [tool]}) and not any(each.search(text) for each in private)
