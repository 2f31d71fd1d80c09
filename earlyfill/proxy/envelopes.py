"""This module sorts a client's headers: which pass on to the engine, and which are in the key."""

import fnmatch
import re
from collections.abc import Iterable

from starlette.types import Scope

from ..settings import Settings
from ..wire.interface import Envelope

CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")

# These are about the connection to us. We have checked the origin, and Ollama would refuse it.
_OURS = (
    *("connection", "keep-alive", "proxy-*", "te", "trailer", "transfer-encoding", "upgrade"),
    *("host", "expect", "content-length", "accept-encoding", "cookie", "origin", "x-earlyfill*"),
)
# A hint may be posted with another client than its completion.
_ABOUT_CLIENT = (
    *("accept", "accept-language", "user-agent", "referer", "priority", "sec-*"),
    *("cache-control", "pragma"),
)
_ABOUT_REQUEST = (
    *("traceparent", "tracestate", "baggage", "b3", "x-b3-*", "sentry-trace", "x-datadog-*"),
    *("x-amzn-trace-id", "x-cloud-trace-context", "request-id", "*-request-id", "x-correlation-id"),
    *("idempotency-key", "x-stainless-*", "*-retry-count", "content-type", "content-encoding"),
)


class Envelopes:
    def __init__(self, settings: Settings) -> None:
        has_key = settings.api_key or settings.backend_key
        credentials = (*CREDENTIALS, settings.backend_key_header or CREDENTIALS[0])
        self._is_ours = _matcher([*_OURS, *(credentials if has_key else ())])
        self._is_about_client = _matcher(_ABOUT_CLIENT)
        self._is_about_request = _matcher([*_ABOUT_REQUEST, *settings.unkeyed_header])

    def of(self, scope: Scope) -> Envelope:
        given = [
            (name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]
        ]
        named = ",".join(value for name, value in given if name == "connection")
        hop_by_hop = named.lower().replace(",", " ").split()
        keyed, about_client, about_request = [], [], []
        for header in given:
            if self._is_ours.match(name := header[0]) or name in hop_by_hop:
                continue
            if self._is_about_client.match(name):
                about_client.append(header)
            elif self._is_about_request.match(name) and name not in CREDENTIALS:
                about_request.append(header)
            else:
                keyed.append(header)
        query = scope["query_string"].decode("latin-1")
        return Envelope(tuple(keyed), tuple(about_client), tuple(about_request), query)


def credentials_in(envelope: Envelope) -> list[tuple[str, str]]:
    return sorted(each for each in envelope.keyed if each[0] in CREDENTIALS)


def _matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(each.lower()) for each in patterns))
