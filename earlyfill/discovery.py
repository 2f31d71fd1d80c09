"""This module finds out which engine is at an address, by read-only routes and without any key.

It uses the standard library's client, since importing httpx would delay `earlyfill run`.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.client import HTTPConnection, HTTPException, HTTPSConnection, InvalidURL
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from .settings import BackendName, is_cloud_model, without_secrets

MLX_DEFAULT = "default_model"  # mlx_lm.server's name for the model that it was started with
_SECONDS, _MOST_BYTES = 2, 2**22
_LATE = 408  # stands for a server that took the connection, and gave no answer in time
_MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError)


class Model(NamedTuple):
    name: str
    is_loaded: bool = False
    context: int | None = None
    is_offered: bool = True  # if not, it is hosted or can't chat, and is used only if it is named


@dataclass
class Engine:
    url: str
    backend: BackendName = "openai"
    product: str = "The server"
    models: list[Model] = field(default_factory=list)
    lists_all: bool = False  # so a model that isn't listed is missing

    @property
    def place(self) -> str:
        return f"{self.product} at {without_secrets(self.url)}"

    def model(self, name: str) -> Model | None:
        def bare(name: str) -> str:
            return name.lower().removesuffix(":latest")

        if self.backend == "llama-server" and len(self.models) == 1:  # it names it by its path
            return self.models[0] if bare(name) in bare(self.models[0].name) else None
        return next((each for each in self.models if bare(each.name) == bare(name)), None)


class Answer(NamedTuple):
    status: int = 0  # 0 if there was none
    headers: Message = Message()
    text: str = ""

    @property
    def json(self) -> Any:
        with suppress(ValueError):
            return json.loads(self.text) if self.status == 200 else {}
        return {}


def ask(url: str, path: str, body: Mapping[str, str] | None = None) -> Answer:
    """Send a GET, or with a body a POST. No proxy is used, and no redirect followed."""
    parts = urlsplit(without_secrets(url))
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    try:
        connection = kind(parts.netloc, timeout=_SECONDS)
    except InvalidURL:
        return Answer()
    try:
        headers = {"Content-Type": "application/json"} if data else {}
        connection.request(method, parts.path.removesuffix("/v1") + path, data, headers)
        answer = connection.getresponse()
        return Answer(
            answer.status, answer.headers, answer.read(_MOST_BYTES).decode(errors="replace")
        )
    except (OSError, HTTPException, ValueError):
        return Answer(_LATE * bool(connection.sock))
    finally:
        connection.close()


def identify(url: str) -> Engine | None:
    """Return None if nothing listens there. A server that isn't identified may bill."""
    listing = ask(url, "/v1/models")
    if not listing.status:
        return None
    for recognise in _RECOGNISERS if listing.status != _LATE else ():
        with suppress(*_MISSHAPEN):
            if engine := recognise(url, listing):
                return engine
    return Engine(url, models=_listed(listing))


def context_of(engine: Engine, name: str) -> int | None:
    """Return the most tokens that this model takes, if the engine tells."""
    model = engine.model(name)
    if not model or model.context or engine.backend != "ollama":
        return model.context if model else None
    with suppress(*_MISSHAPEN):
        about = ask(engine.url, "/api/show", {"model": model.name}).json
        limits = [n for key, n in about["model_info"].items() if key.endswith(".context_length")]
        return min(map(int, limits + re.findall(r"num_ctx\s+(\d+)", about.get("parameters", ""))))
    return None


def lacks_route(engine: Engine, path: str) -> bool:
    """An empty request is refused before any model is looked at, and not as a missing route is."""
    if engine.backend == "openai" or engine.product == "llama-swap":
        return False  # the one may bill, and the other passes any API on
    answer = ask(engine.url, path, {})
    return answer.status == 404 or "Unexpected endpoint" in answer.text  # as LM Studio puts it


def is_earlyfill(url: str) -> bool:
    """With --api, it passes its engine's routes on, and so looks like that."""
    return ask(url, "/earlyfill-attach.js").headers.get_content_type() == "text/javascript"


def is_mlx(headers: Mapping[str, str] | Message) -> bool:
    """Tell whether an answer is from mlx_lm.server, which has no route of its own."""
    is_pythons = str(headers.get("server")).startswith("BaseHTTP/")
    return is_pythons and headers.get("access-control-allow-methods") == "*"


def lm_studio_models(listing: Any) -> list[Model]:
    """Read /api/v1/models. A loaded instance may have a name of its own."""
    models = []
    for each in listing["models"]:
        chats, instances = each["type"] != "embedding", each["loaded_instances"]
        contexts = {one["id"]: one["config"].get("context_length") for one in instances}
        for name, context in (
            {each["key"]: next(iter(contexts.values()), None)} | contexts
        ).items():
            is_offered = chats and (name in contexts or not contexts)
            models.append(Model(name, chats and bool(instances), context, is_offered))
    return models


def llama_swap_models(listing: Any, running: Any) -> list[Model]:
    """Read /v1/models and /running. A peer is another server, which may bill."""
    loaded = [each["model"] for each in running["running"]]
    peers = {m["id"]: "peerID" in m.get("meta", {}).get("llamaswap", {}) for m in listing["data"]}
    return [
        Model(name, name in loaded, is_offered=not is_peer)
        for name, is_peer in (dict.fromkeys(loaded, False) | peers).items()
    ]


def _listed(listing: Answer) -> list[Model]:
    with suppress(*_MISSHAPEN):
        return [Model(str(m["id"]), context=m.get("max_model_len")) for m in listing.json["data"]]
    return []


def _owners(listing: Answer) -> set[str]:
    return {each.get("owned_by") for each in listing.json.get("data", ())}


def _llama_swap(url: str, listing: Answer) -> Engine | None:
    models = llama_swap_models(listing.json, ask(url, "/running").json)
    return Engine(url, "self-hosted", "llama-swap", models, True)


def _llama_server(url: str, listing: Answer) -> Engine | None:
    """While it loads, and if it wants a key, only its header shows."""
    props = ask(url, "/props")
    if not ("default_generation_settings" in props.json or props.headers["server"] == "llama.cpp"):
        return None
    context = props.json.get("default_generation_settings", {}).get("n_ctx") or None
    models = [
        Model(each["id"], each.get("status", {}).get("value") != "unloaded", context)
        for each in listing.json.get("data", ())
    ]
    return Engine(url, "llama-server", "llama-server", models, bool(models))


def _lm_studio(url: str, _: Answer) -> Engine | None:
    models = lm_studio_models(ask(url, "/api/v1/models").json)
    return Engine(url, "self-hosted", "LM Studio", models, True)


def _ollama(url: str, _: Answer) -> Engine | None:
    loaded = {
        each["name"]: each.get("context_length") for each in ask(url, "/api/ps").json["models"]
    }
    models = []
    for each in ask(url, "/api/tags").json["models"]:
        name, family = each["name"], each.get("details", {}).get("family", "")
        is_other = (
            each.get("remote_host")
            or is_cloud_model(name)
            or re.search("bert|embed", family + name)
        )
        models.append(Model(name, name in loaded, loaded.get(name), not is_other))
    return Engine(url, "ollama", "Ollama", models, True)


def _vllm(url: str, listing: Answer) -> Engine | None:
    is_own = _owners(listing) == {"vllm"} or (
        listing.status == 401 and "vllm:" in ask(url, "/metrics").text
    )
    if is_own and "version" in ask(url, "/version").json:
        return Engine(url, "vllm", "vLLM", _listed(listing), listing.status == 200)
    return None


def _sglang(url: str, listing: Answer) -> Engine | None:
    if _owners(listing) == {"sglang"} and "model_path" in ask(url, "/get_model_info").json:
        return Engine(url, "sglang", "SGLang", _listed(listing))
    return None


def _mlx(url: str, listing: Answer) -> Engine | None:
    if is_mlx(listing.headers) and "status" in ask(url, "/health").json:
        return Engine(url, "self-hosted", "mlx_lm.server", [Model(MLX_DEFAULT, True)])
    return None


# Each returns None, or raises at an answer of another shape.
_RECOGNISERS: tuple[Callable[[str, Answer], Engine | None], ...] = (
    *(_llama_swap, _llama_server, _lm_studio, _ollama, _vllm, _sglang, _mlx),
)
