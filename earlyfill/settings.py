"""Each setting of the service is a field here, a flag, and an EARLYFILL_ variable."""

import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, cast
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from .core import Mode, Sampling, Temperature, TopP
from .text import read_text

BackendName: TypeAlias = Literal[
    "local", "llama-server", "ollama", "vllm", "sglang", "self-hosted", "openai"
]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_KV_BYTES = 2 * 2**30
# A star stands for a whole host, its subdomains or the port. Browsers send a host in ASCII.
_ORIGIN = re.compile(
    r"[a-z][a-z\d+.-]*://(\*|(\*\.)?[\w.+-]+|\[[\da-f:.]+\])(:(\d+|\*))?/?",
    re.ASCII | re.IGNORECASE,
)


def _split_commas(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _parse_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def check_url(given: str) -> str:
    url = urlsplit(given)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("write an address like http://127.0.0.1:8080")
    return given


def _check_route(given: str) -> str:
    if not (given.startswith("/") and given.strip("/*")):
        raise ValueError("write a path like /api/pull")
    return given


def advice_for_file(origin: str) -> str | None:
    """A page opened as a file has no origin of its own, and neither has any sandboxed frame."""
    if origin != "null" and not origin.startswith("file:"):
        return None
    return (
        "any site can claim the origin of a file, so serve the page's folder with "
        "`python -m http.server 8001 --bind 127.0.0.1`, open it there, and give "
        "--allow-origin http://127.0.0.1:8001"
    )


def _check_origin(given: str) -> str:
    if advice := advice_for_file(given):
        raise ValueError(advice)
    if given != "*" and not _ORIGIN.fullmatch(given):
        examples = "https://example.com, https://*.example.com or http://localhost:*"
        raise ValueError(f"write an origin like {examples}, not {given}")
    return given


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ip_address(name).is_loopback
    return name == "localhost"


def without_secrets(url: str) -> str:
    """An address may have a password, or a key in its query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def is_cloud_model(name: str) -> bool:
    """Tell whether Ollama passes a model of this name on to its hosted service."""
    return name.strip().lower().endswith((":cloud", "-cloud"))


_Url: TypeAlias = Annotated[str, AfterValidator(check_url)]
_Origin: TypeAlias = Annotated[str, AfterValidator(_check_origin)]
_HeaderName: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
_HeaderPattern: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+\*?$")]
_Route: TypeAlias = Annotated[str, AfterValidator(_check_route)]
_COMMAS = BeforeValidator(_split_commas)


class _Replies(BaseModel):
    """The model and its replies"""

    model: str | None = Field(
        None,
        description="A Hugging Face name, a folder, a GGUF file, or the backend's name. "
        f"The embedded engine's default is {DEFAULT_MODEL}.",
    )
    system: str | None = Field(None, description="The system prompt, instead of the template's.")
    system_file: Path | None = Field(None, description="A file that holds the system prompt.")
    max_tokens: int = Field(512, ge=1, description="The longest reply.")
    temperature: Temperature | None = Field(
        None, description="Used where the client gives none, instead of the model's."
    )
    top_p: TopP | None = Field(
        None, description="Used where the client gives none, instead of the model's."
    )
    context_tokens: int | None = Field(
        None, ge=2, description="The longest prompt plus reply, if less than the model's."
    )
    reply_prefix: str | None = Field(None, description="Text that every reply starts with.")
    allow_client_prefix: bool = Field(False, description="Let a client send its own reply_prefix.")
    mode: Mode | None = Field(
        None, description="The most that is done during typing; by default draft, or off if hosted."
    )
    draft_budget: float = Field(
        0.7, ge=0, le=100, description="Forward passes that drafting may spend for each key typed."
    )
    draft_requests: float = Field(
        3,
        ge=0,
        le=100,
        description="Mean extra requests for a message: drafts, and warm-ups that are billed.",
    )
    guess_endings: bool = Field(
        True, description="Whether to draft for the guessed end of a nearly finished message."
    )
    holdout: float = Field(
        0, ge=0, le=1, description="The share of conversations that get no early work, for /status."
    )
    send_drafts: bool = Field(
        False, description="Send the start of each draft ahead, so a client can read it unsent."
    )


class _EmbeddedEngine(BaseModel):
    """The embedded engine"""

    chat_template: str | None = Field(
        None, description="A Jinja file, or its text, instead of the model's chat template."
    )
    threads: int | None = Field(
        None, ge=1, description="CPU threads; by default one to a usable core."
    )
    device: str = Field("auto", description="cpu, cuda, mps or another torch device.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The type that the weights are loaded in."
    )
    kv_memory: ByteSize | None = Field(
        None,
        description="The cap on cache memory: 2GiB, or on CUDA a quarter of what is free.",
    )
    cache_dir: Path | None = Field(None, description="A folder for caches of submitted text.")
    cache_dir_size: ByteSize = Field(cast(ByteSize, "10GiB"), description="The cap on that folder.")


class _RemoteEngines(BaseModel):
    """Remote engines"""

    backend: BackendName = Field(
        "local",
        description="The engine that runs the model. A command can find that out from the address.",
    )
    backend_url: Annotated[tuple[_Url, ...], NoDecode, _COMMAS] = Field(
        (), description="The engine's base address. Repeat it for replicas."
    )
    backend_key_header: _HeaderName | None = Field(
        None, description="The header for EARLYFILL_BACKEND_KEY, if it is no bearer key."
    )
    backend_slots: int | None = Field(
        None, ge=1, description="Requests that one engine serves at once, if it doesn't say."
    )
    backend_options: Annotated[dict[str, Any], NoDecode, BeforeValidator(_parse_json)] = Field(
        {}, description="A JSON object that is added to each request."
    )
    backend_timeout: float | None = Field(
        None,
        gt=0,
        description="Seconds of silence that fail a reply: 60, or no limit if it is relayed.",
    )
    affinity_header: _HeaderName | None = Field(
        None,
        description="A header that names the conversation to a router.",
    )
    prefill_url: Annotated[tuple[_Url, ...], NoDecode, _COMMAS] = Field(
        (), description="Experimental: a llama-server that takes the typing. Repeatable."
    )


class _Api(BaseModel):
    """The API routes"""

    api: bool = Field(False, description="Serve the engine's APIs, and the tag for other pages.")
    pass_route: Annotated[tuple[_Route, ...], NoDecode, _COMMAS] = Field(
        (),
        description="A path of the engine's that clients may use, such as /api/pull. Repeatable.",
    )
    unkeyed_header: Annotated[tuple[_HeaderPattern, ...], NoDecode, _COMMAS] = Field(
        (), description="A header that may differ between a hint and its completion. Repeatable."
    )
    max_body_size: ByteSize = Field(
        cast(ByteSize, "16MiB"), description="The largest request for a completion."
    )
    max_hint_size: ByteSize = Field(cast(ByteSize, "16MiB"), description="The largest hint.")
    hints_per_second: int = Field(50, ge=1, description="The most for one channel.")
    max_channels: int = Field(1024, ge=1, description="The most text boxes with a hint, at once.")
    chat_memory: ByteSize = Field(
        cast(ByteSize, "128MiB"), description="The cap on memory for all that is kept of chats."
    )
    chat_memory_hours: float = Field(
        24, gt=0, le=8760, description="How long a chat stays in that memory after its last reply."
    )
    remember_chats: bool = Field(
        False, description="Keep each chat's last request on disk, to warm it after a restart."
    )
    slot_files_size: ByteSize = Field(
        cast(ByteSize, "20GiB"), description="The cap on llama-server's slot files; 0 saves none."
    )


class _Hooks(BaseModel):
    """Hooks"""

    context_url: _Url | None = Field(
        None, description="The hook that retrieves a message's context."
    )
    turn_url: _Url | None = Field(None, description="The hook that is told of each finished turn.")
    hook_timeout: float = Field(5, gt=0, description="Seconds that a hook may take.")
    context_chars: int = Field(
        32_000, ge=1, description="The most that the context hook may return."
    )


class _Service(BaseModel):
    """The service"""

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port; 0 picks a free one.")
    allow_origin: Annotated[tuple[_Origin, ...], NoDecode, _COMMAS] = Field(
        (), description="A page origin that may connect, besides the server's own. Repeatable."
    )
    allow_host: Annotated[tuple[str, ...], NoDecode, _COMMAS] = Field(
        (), description="A Host that a reverse proxy forwards. Repeatable."
    )
    allow_trials: bool = Field(
        False, description="Let a client supply a history and unload the model, as bench does."
    )
    store: str | None = Field(
        None,
        description="An SQLite file, memory, or redis://; by default a file in your data folder.",
    )
    retention_days: float | None = Field(
        None, gt=0, description="Delete a conversation this long after its last turn."
    )
    shutdown_seconds: float | None = Field(
        None,
        ge=0,
        description="How long replies may go on after SIGTERM; by default 8, or 25 with --api.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="At info, each turn is logged, without its text."
    )
    log_format: Literal["auto", "text", "json"] = Field(
        "auto", description="auto is text at a terminal, and otherwise JSON."
    )


class _SignIn(BaseModel):
    """Sign-in"""

    auth_jwks_url: _Url | None = Field(
        None, description="Where an identity provider has the public keys of its tokens."
    )
    auth_audience: str | None = Field(None, description="The aud that a token must have.")
    auth_issuer: str | None = Field(None, description="The iss that a token must have.")
    list_conversations: bool = Field(
        True, description="Whether signed-in users can list their conversations, on any device."
    )


class _Limits(BaseModel):
    """Limits"""

    message_chars: int = Field(32_000, ge=1, description="The longest message.")
    messages_per_second: int = Field(200, ge=1, description="The most from one connection.")
    max_connections: int = Field(4096, ge=1, description="The most connections, in all.")
    user_connections: int = Field(32, ge=1, description="The most for one signed-in user.")
    max_replies: int = Field(256, ge=1, description="The most replies, running and queued.")
    hello_seconds: float = Field(10, gt=0, description="How long a connection has to say hello.")
    reader_buffer: int = Field(
        1_000_000, ge=1, description="The most characters that may wait for a slow reader."
    )


# `--help` lists these groups in this order, under their docstrings.
class Settings(
    BaseSettings,
    _Replies,
    _EmbeddedEngine,
    _RemoteEngines,
    _Api,
    _Hooks,
    _Service,
    _SignIn,
    _Limits,
):
    """This class takes every setting of the service as a keyword argument.

    Each flag of `earlyfill serve --help` is one, so --max-tokens is `max_tokens`. A setting that
    is left out comes from its EARLYFILL_ variable, or else has its default. None means automatic.

    Raises:
        pydantic.ValidationError: A value is unknown or out of range, or two don't go together.
    """

    model_config = SettingsConfigDict(
        env_prefix="EARLYFILL_",
        env_ignore_empty=True,
        frozen=True,
        validate_default=True,
        hide_input_in_errors=True,
    )

    # These have no flags, since other users of a machine can read a command line.
    api_key: SecretStr | None = None
    auth_secret: SecretStr | None = None
    backend_key: SecretStr | None = None
    hook_key: SecretStr | None = None
    metrics_key: SecretStr | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_service_link_is_no_port(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Kubernetes sets EARLYFILL_PORT to tcp://… in each pod, for a service of that name."""
        is_link = str(given.get("port")).startswith("tcp://")
        return {name: value for name, value in given.items() if name != "port" or not is_link}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.system is not None and self.system_file is not None:
            raise ValueError("give --system or --system-file, not both")
        if self.backend_url and self.backend == "local":
            raise ValueError("--backend-url needs --backend, to say which engine is there")
        if self.chat_template and self.backend != "local":
            raise ValueError("--chat-template is for the local backend; an engine has its own")
        if self.uses_prefixes and self.backend in ("openai", "self-hosted"):
            raise ValueError(
                f"the {self.backend} backend can't continue a message, so it takes no prefix"
            )
        if self.prefill_url and self.backend != "llama-server":
            raise ValueError("--prefill-url works only with --backend llama-server")
        if (self.auth_audience or self.auth_issuer) and not self.needs_token:
            raise ValueError("to check tokens, also set EARLYFILL_AUTH_SECRET or --auth-jwks-url")
        if self.api and not self.api_key and (self.needs_token or not is_loopback(self.host)):
            raise ValueError("--api needs EARLYFILL_API_KEY, except on loopback with no sign-in")
        return self

    def sampling(self, asked: Sampling) -> Sampling:
        """Fill in this server's defaults, and apply its limit on the length of a reply."""
        return replace(
            asked,
            max_tokens=min(asked.max_tokens or self.max_tokens, self.max_tokens),
            temperature=self.temperature if asked.temperature is None else asked.temperature,
            top_p=asked.top_p or self.top_p,
        )

    def for_function_backend(self) -> Self:
        """A function gets no unsent text until a mode is set, as it may not be ready for drafts."""
        return self.model_copy(update={"mode": self.mode or "off"})

    @property
    def chosen_mode(self) -> Mode:
        """A hosted service gets no typing unasked."""
        is_cloud = self.backend == "ollama" and is_cloud_model(self.model or "")
        return self.mode or ("off" if self.backend == "openai" or is_cloud else "draft")

    @property
    def embedded_model(self) -> str:
        return self.model or DEFAULT_MODEL

    @property
    def reply_timeout(self) -> float:
        """Return the limit on silence for a reply that isn't relayed."""
        return self.backend_timeout or 60

    @property
    def drain_seconds(self) -> float:
        """An application's stream is lost if it is cut, so it gets most of a pod's 30 seconds."""
        return (25 if self.api else 8) if self.shutdown_seconds is None else self.shutdown_seconds

    @property
    def retention_seconds(self) -> float:
        return self.retention_days * 86_400 if self.retention_days else math.inf

    @property
    def needs_token(self) -> bool:
        return bool(self.auth_secret or self.auth_jwks_url)

    @property
    def uses_prefixes(self) -> bool:
        return bool(self.reply_prefix or self.allow_client_prefix)

    @cached_property
    def system_prompt(self) -> str | None:
        """The file is read once, so that every part of the server has the same."""
        return read_text(self.system_file).strip() if self.system_file else self.system
