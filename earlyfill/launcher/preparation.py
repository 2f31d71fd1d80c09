"""Before a program starts, this module settles its engine and model, and checks that they fit."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from secrets import token_hex
from typing import Self

from pydantic import SecretStr

from ..discovery import Engine, context_of, identify, lacks_route
from ..errors import SetupError
from ..settings import Settings, without_secrets
from .agent import Agent, agent_for, all_agents
from .choice import choose, engine_with, find_engines
from .commands import current_folder, prefix_path
from .variables import PATHS, Variables, address_of, keys_for, variables_for

_PLACEHOLDER_KEY = "none"
_CHAT, _MESSAGES = "/v1/chat/completions", "/v1/messages"
_CHARS_PER_TOKEN = 5  # of a prefix as JSON, which is more than most tokenizers get


@dataclass
class Preparation:
    command: Sequence[str]
    outer: Mapping[str, str]  # the user's variables
    settings: Settings
    engine: Engine | None = None  # unless it is the embedded one, or a service
    agent: Agent | None = None  # if that is to be set up
    model: str = ""  # that it is set up with
    is_found: bool = False  # the user has named neither its kind nor its address

    @classmethod
    def of(
        cls,
        command: Sequence[str],
        outer: Mapping[str, str],
        given: Settings,
        has_backend: bool,
        read: Callable[..., Settings],
    ) -> Self:
        """`read` returns the settings that were `given`, with what has been found out."""
        backend, urls, model = (
            given.backend if has_backend else None,
            given.backend_url,
            given.model,
        )
        agent = agent_for(command)
        # A fixed port is for an agent that the user has set up.
        is_wanted = agent and agent.needs_set_up(command, outer) and (model or not given.port)
        agent = agent if is_wanted else None
        if backend in ("local", "openai"):
            settings = given
            is_embedded = backend == "local"
            model = settings.embedded_model if is_embedded else model
            agent = None if agent and _is_elsewhere(agent, outer, urls) else agent
            return cls(
                command, outer, settings, None, agent if model else None, model or ""
            )._checked()
        engines = _given_engines(urls) if urls else find_engines(outer, backend)
        if agent and _is_elsewhere(agent, outer, [*urls, *(each.url for each in engines)]):
            agent = None
        theirs = agent.users_model(command, outer) if agent else ""
        model = theirs if theirs and any(each.model(theirs) for each in engines) else model
        engine = engine_with(engines, model) if model else engines[0]
        if agent and not model and (choice := choose(engines, is_required=not urls)):
            engine, model = choice
        is_swap = backend == "llama-server" and engine.product == "llama-swap"
        found = {"backend": engine.backend if is_swap or not backend else backend}
        settings = read(**found, **({} if urls else {"backend_url": (engine.url,)}))
        agent, is_found = agent if model else None, not (urls or backend)
        return cls(command, outer, settings, engine, agent, model or "", is_found)._checked()

    def launch(self, url: str) -> tuple[Sequence[str], Variables]:
        """Return the program's command and variables, given the address of our proxy."""
        variables, settings = variables_for(self.outer, self.settings, url), self.settings
        values, is_local = variables.values, settings.backend != "openai"
        if is_local:
            for each in all_agents().values():
                values = each.cache_variables | values
        if not self.agent:
            if self.is_found and not settings.api_key:  # so no key was meant for this engine
                values |= dict.fromkeys(keys_for(values, url), _PLACEHOLDER_KEY)
            return self.command, variables._replace(values=values)
        if name := self.agent.address_variable:  # or it would call its maker's service
            values[name] = url + PATHS[name]
        key = settings.api_key.get_secret_value() if settings.api_key else _PLACEHOLDER_KEY
        if is_local or self.engine or settings.api_key:
            keys = keys_for(values, url)
            values = {name: value for name, value in values.items() if name not in keys}
        elif self.agent.api != _MESSAGES:  # the user has named this service, which wants their key
            key = values.get("OPENAI_API_KEY") or key
        elif values.get("ANTHROPIC_API_KEY"):
            key = ""
        command, values = self.agent.set_up(self.command, values, url, self.model, key)
        return command, variables._replace(values=values)

    def short_context(self, is_after: bool = False) -> str:
        """Return a line if the prefix doesn't fit. Ollama may tell only after the launch."""
        engine = identify(self.engine.url) if self.engine and is_after else self.engine
        model, tokens = self.model, self.agent.prefix_tokens if self.agent else 0
        path = prefix_path(self.command, current_folder(), self.settings, self.model)
        with suppress(OSError, ValueError, LookupError, TypeError):
            body = json.loads(path.read_bytes())["body"]
            model = model or str(body["model"])
            tokens = len(json.dumps(body, ensure_ascii=False)) // _CHARS_PER_TOKEN
            if body.get("options", {}).get("num_ctx") or self.settings.backend_options:
                return ""  # the request brings its own context
        if not (engine and tokens and engine.models):
            return ""
        is_only = engine.backend == "llama-server" and len(engine.models) == 1
        context = context_of(engine, engine.models[0].name if is_only else model)
        if not context or context >= tokens:
            return ""
        cure = {"ollama": "OLLAMA_CONTEXT_LENGTH", "llama-server": "--ctx-size"}.get(engine.backend)
        return (
            f"{engine.place} has a context of {context:,} tokens, and the prefix alone takes over "
            f"{tokens:,}. Raise {cure or 'it'}."
        )

    def _checked(self) -> Self:
        settings = self.settings
        if not (agent := self.agent):
            self.model = ""
            return self
        is_service, name = settings.backend == "openai" and not self.engine, agent.address_variable
        if is_service and name and name not in variables_for(self.outer, settings, "").values:
            raise SetupError(
                f"{agent.title} needs {agent.api}. If the service has that, "
                f"set {name} to its address."
            )
        is_embedded = settings.backend == "local"
        if agent.api != _CHAT and (
            is_embedded or (self.engine and lacks_route(self.engine, agent.api))
        ):
            place = self.engine.place if self.engine else "The embedded engine"
            raise SetupError(
                f"{place} doesn't serve {agent.api}, which {agent.title} needs. "
                "Use a current Ollama, llama-server, LM Studio or vLLM."
            )
        if settings.api_key:  # the program gets none of the user's secrets, so it has its own
            self.settings = settings.model_copy(update={"api_key": SecretStr(token_hex(16))})
        return self


def _is_elsewhere(agent: Agent, outer: Mapping[str, str], urls: Sequence[str]) -> bool:
    """Tell whether the user has pointed the agent at another server."""
    given = outer.get(agent.address_variable, "").strip()
    return bool(given) and address_of(given) not in map(address_of, urls)


def _given_engines(urls: Sequence[str]) -> list[Engine]:
    """Return the first that answers. One that may need an HTTP proxy isn't held to that."""
    for url in urls:
        if engine := identify(url) or (Engine(url) if url.startswith("https:") else None):
            return [engine]
    raise SetupError(f"The engine at {without_secrets(urls[0])} isn't answering. Start it first.")
