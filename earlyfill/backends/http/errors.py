"""This module tells why a request to an engine failed, and whether to ask again."""

import random
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Literal, TypeAlias

from ...errors import EarlyfillError

Kind: TypeAlias = Literal[
    "too_long",  # the prompt, or the prompt and `max_tokens` together
    "blocked",  # by a content filter
    "refused",  # something else in this request
    "setup",  # the key, the account, the address or the model
    "busy",  # for the moment, and for everyone
    "failed",  # on this request; the engine may be well
    "down",
]

UNKNOWN_SHAPE = (AttributeError, LookupError, TypeError)  # what reading such an answer raises

# As OpenAI's own clients retry.
_RETRIES, _FIRST_PAUSE = 2, 0.5
_UNSTATED_LIMIT = 20  # of a service that only tells how much is left
_LONGEST_WAIT = 20  # seconds; if Retry-After asks for more, the user had better be told

_KEY = "refuses the key; check EARLYFILL_BACKEND_KEY"
_ACCOUNT = "has no credit left for this key"
_MODEL = "has no such model or route; check --model and --backend-url"
_LONG = "finds the prompt too long"
# Engines give one status to several faults, so their words come first. The first match counts.
_BY_WORDS: list[tuple[str, Kind, str]] = [
    (r"context size has been exceeded", "busy", "has its shared cache full"),  # llama-server
    (r"content[_ ](filter|policy|management)|was flagged", "blocked", "blocked the message"),
    (r"insufficient_quota|credit balance", "setup", _ACCOUNT),
    (r"api[_ ]key[_ ](is )?(not valid|invalid|expired)|(valid|incorrect) api key", "setup", _KEY),
    (r"model_not_found|invalid model|model \S+ (not found|does not exist)", "setup", _MODEL),
    (r"request too large|exceeds the .{0,20}context", "too_long", _LONG),
]
# These count only in a refusal, since advice on a rate limit or on memory has them too.
_TOO_LONG = re.compile(
    r"context[_ ](size|length|limit|window)|max(imum|_model)[\w ]{0,16}(len|tokens)"
    r"|(prompt|input|string) (is )?too long|tokens'? is too large"
    r"|reduce the length|`inputs` (tokens|must have less)",
    re.IGNORECASE,
)
_UNKNOWN_FIELD = r"unknown|unrecogni|unexpected|unsupported(?!.value)|not (permitted|allowed)"
_BY_STATUS: dict[int | None, tuple[Kind, str]] = {
    **dict.fromkeys((400, 422), ("refused", "refused the request")),
    **dict.fromkeys((401, 403), ("setup", _KEY)),
    402: ("setup", _ACCOUNT),
    **dict.fromkeys((404, 405), ("setup", _MODEL)),
    413: ("too_long", _LONG),
    **dict.fromkeys((408, 409, 429, 503, 529), ("busy", "is busy")),
    **dict.fromkeys((502, 504), ("down", "can't be reached by its gateway")),
}
_FOR_USERS: dict[Kind, tuple[str, str]] = {
    "too_long": ("too_long", "This message is too long for the model. Shorten it."),
    "blocked": ("forbidden", "A content filter of the model's server blocked this reply."),
    "refused": ("backend_error", "The model's server {}. Change that, or tell the operator."),
    "setup": ("backend_error", "Tell the operator that the model's server {}."),
    "busy": ("backend_error", "The model's server is busy. Try again soon."),
    "failed": ("backend_error", "The model's server failed. Send the message again."),
    "down": ("backend_error", "The model's server failed. Send the message again."),
}


class EngineError(Exception):
    """Its message is safe to show. `detail` is the engine's own, and may quote the prompt."""

    def __init__(
        self, problem: str, kind: Kind = "failed", detail: str = "", may_have_run: bool = True
    ) -> None:
        super().__init__(problem)
        self.kind, self.detail, self.may_have_run = kind, detail, may_have_run
        self.status: int | None = None
        self.fields: list[str] = []  # of the request, that a refusal names
        self.retry_after = 0.0  # seconds

    @property
    def is_the_requests_fault(self) -> bool:
        """Tell whether no other replica would take it either."""
        return self.kind in ("too_long", "blocked", "refused")

    @property
    def is_about_value(self) -> bool:
        return bool(re.search(r"at least|minimum|higher|greater|between|>=|must be", self.detail))

    @property
    def is_about_unknown_field(self) -> bool:
        said = re.search(_UNKNOWN_FIELD, self.detail, re.IGNORECASE)
        return bool(said) and not self.is_about_value

    def pause_before_retry(self, retries: int) -> float | None:
        """Return the seconds to wait after so many retries, or None if asking again is no use."""
        has_answered = self.kind in ("busy", "failed") or self.status in (502, 504)
        if not has_answered or retries >= _RETRIES or self.retry_after > _LONGEST_WAIT:
            return None
        # With jitter, so that those who were refused together don't come back together.
        return (self.retry_after or _FIRST_PAUSE * 2.0**retries) * random.uniform(1, 1.25)

    def for_user(self, has_begun: bool = False) -> EarlyfillError:
        """`too_long` has the reply written again, which can't be done once it has begun."""
        code, message = _FOR_USERS["failed" if has_begun and self.kind == "too_long" else self.kind]
        return EarlyfillError(code, message.format(self))


class SilenceError(EngineError):
    """Sending the message again wouldn't help, so the user is told of the limit."""

    def for_user(self, has_begun: bool = False) -> EarlyfillError:
        return EarlyfillError("backend_error", f"The model's server {self}.")


def classify(
    status: int | None, detail: str, sent: Iterable[str], headers: Mapping[str, str]
) -> EngineError:
    """Read an engine's error, given the names of the fields that it was `sent`."""
    worded = (each[1:] for each in _BY_WORDS if re.search(each[0], detail, re.IGNORECASE))
    kind, problem = next(worded, None) or _BY_STATUS.get(status, ("failed", "reported an error"))
    if (kind == "refused" or (kind, status) == ("failed", None)) and _TOO_LONG.search(detail):
        kind, problem = "too_long", _LONG
    elif kind == "failed" and status and status < 500:
        kind, problem = "setup", f"answers with status {status}; check --backend-url"
    named = set(re.findall(r"\w+", detail)) - {"model", "stream"}
    fields = [name for name in sent if name in named]
    if kind not in ("refused", "failed") or "messages" in fields:  # it quotes the whole request
        fields = []
    if fields and kind == "refused":
        problem = f"refuses {' and '.join(fields)}, as it is set"
    # An answer about a key may quote part of it.
    error = EngineError(problem, kind, "" if problem == _KEY else f"({status or 200}) {detail}")
    error.status, error.fields, error.retry_after = status, fields, retry_after(headers)
    error.may_have_run = kind != "busy" and not 0 < (status or 0) < 500
    return error


def is_busy(status: int) -> bool:
    return status in _BY_STATUS and _BY_STATUS[status][0] == "busy"


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds to wait, whether the header has those or a date. Without one it is 0."""
    given = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(given))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(given).timestamp() - time.time())
    return 0


def is_near_rate_limit(headers: Mapping[str, str]) -> bool | None:
    """Tell whether under half is left of any of a service's limits, if it says."""
    shares = []
    for name, left in headers.items():
        if "ratelimit" in name and "remaining" in name:
            with suppress(ValueError, ZeroDivisionError):
                limit = headers.get(name.replace("remaining", "limit"), _UNSTATED_LIMIT)
                shares.append(float(left) / float(limit))
    return min(shares) < 0.5 if shares else None
