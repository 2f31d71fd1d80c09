"""This module decides the program's variables, which also reach every program that it starts."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from ..settings import Settings

_OPENAI, _ANTHROPIC, _OLLAMA = "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "OLLAMA_HOST"
PATHS = {_OPENAI: "/v1", _ANTHROPIC: "", _OLLAMA: ""}
_KEYS = {_OPENAI: ["OPENAI_API_KEY"], _ANTHROPIC: ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"]}
_OURS = {f"EARLYFILL_{name.upper()}" for name in (*Settings.model_fields, "token")}
_THIS_MACHINE = ("", "localhost", "::1", "::", "0.0.0.0")


class Variables(NamedTuple):
    values: dict[str, str]
    left: list[str]  # those that would point to us, had the user not named another address


def variables_for(outer: Mapping[str, str], settings: Settings, base: str) -> Variables:
    """Return the program's variables, given the user's and the address of our proxy."""
    # An address or an option of ours may hold a password too, so the program gets no setting.
    values = {name: value for name, value in outer.items() if name.upper() not in _OURS}
    ours, left = set(map(address_of, (*settings.backend_url, base))), []
    for name, path in PATHS.items():
        given, is_served = outer.get(name, "").strip(), name in _served(settings)
        if address_of(given, name == _OLLAMA) in ours if given else is_served:
            values[name] = base + path
        elif is_served:
            left.append(name)
    return Variables(values | _bypassing(outer, urlsplit(base).hostname or ""), left)


def keys_for(variables: Mapping[str, str], base: str) -> set[str]:
    """Return the names of the keys that would now go to our proxy, and so to the engine."""
    ours = [name for name in _KEYS if variables.get(name, "").startswith(base)]
    return {key for name in ours for key in _KEYS[name] if variables.get(key)}


def address_of(url: str, is_ollamas: bool = False) -> str:
    """Return one spelling for all addresses of a server. OLLAMA_HOST may be a bare host or port."""
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"//{url}")
        usual = {"http": 80, "https": 443}.get(parts.scheme, 11434 if is_ollamas else 80)
        host = "127.0.0.1" if (parts.hostname or "") in _THIS_MACHINE else parts.hostname
        path = parts.path.rstrip("/").removesuffix("/v1")
        return f"{parts.scheme or 'http'}://{host}:{parts.port or usual}{path}"
    return url


def _served(settings: Settings) -> tuple[str, ...]:
    """A service has one API, and must not get the key that a program has for another."""
    if settings.backend == "openai":
        is_anthropics = any("anthropic" in address_of(each) for each in settings.backend_url)
        return (_ANTHROPIC if is_anthropics else _OPENAI,)
    return {"local": (_OPENAI,), "ollama": (*PATHS,)}.get(settings.backend, (_OPENAI, _ANTHROPIC))


def _bypassing(outer: Mapping[str, str], host: str) -> dict[str, str]:
    """Keep requests to us away from an HTTP proxy. Programs differ in the spelling they read."""
    if not any(name.lower().endswith("_proxy") for name in outer):
        return {}  # setting one would hide the system's proxy settings from some programs
    either = outer.get("no_proxy") or outer.get("NO_PROXY")
    lists = {name: outer.get(name) or either for name in ("no_proxy", "NO_PROXY")}
    return {
        name: hosts if hosts == "*" else ",".join(filter(None, (hosts, host)))
        for name, hosts in lists.items()
    }
