"""This is the dialect of LM Studio, llama-swap, mlx_lm.server and other servers that don't bill.

Each may unload one model when it is asked for another, so what it has loaded must be known.
"""

from contextlib import suppress

from ...core import Finish
from ...discovery import MLX_DEFAULT, Model, is_mlx, llama_swap_models, lm_studio_models
from .cache import LoadedModel
from .call import Call
from .dialect import Dialect, EngineInfo
from .errors import UNKNOWN_SHAPE, EngineError
from .profiles import Traits


class SelfHosted(Dialect):
    _route = ""  # that tells what is loaded
    _listed: tuple[str, ...] = ()
    _peers: frozenset[str] = frozenset()
    _last_model, _is_mlx = "", False

    async def inspect(self, model: str | None) -> EngineInfo:
        info = await super().inspect(model)
        self._listed, self._route, self._last_model = tuple(info.models), "", ""
        for route in ("/running", "/api/v1/models"):
            with suppress(EngineError, *UNKNOWN_SHAPE):
                models = {each.name: each for each in await self._models(route)}
                self._route, chosen = route, models.get(info.chosen(model), Model(""))
                return info._replace(context_tokens=chosen.context or info.context_tokens)
        async with (
            self.client.silence(self.client.seconds),
            self.client.answer("/health", None, None) as answer,
        ):
            self._is_mlx = is_mlx(answer.headers)
        return info

    async def is_hosted(self, model: str) -> bool:
        return model in self._peers

    async def traits(self, model: str) -> Traits:
        """mlx_lm.server works on a copy, so no warm-up cuts back what it has."""
        return Traits("unknown", may_cut=not self._is_mlx)

    async def loaded_models(self) -> dict[str, LoadedModel] | None:
        """A server that doesn't tell has the last model that it was asked for, or its only one."""
        if self._route:
            models = await self._models(self._route)
            return {each.name: LoadedModel(each.context) for each in models if each.is_loaded}
        if self._last_model:
            return {self._last_model: LoadedModel()}
        names = (MLX_DEFAULT, *self._listed * (len(self._listed) == 1))
        return dict.fromkeys(names, LoadedModel()) if self._listed else None

    async def complete(self, call: Call) -> Finish:
        self._last_model = call.model
        return await super().complete(call)

    async def _models(self, route: str) -> list[Model]:
        told = await self.client.json(route)
        if route != "/running":
            return lm_studio_models(told)
        models = llama_swap_models(await self.client.json("/v1/models"), told)
        self._peers = frozenset(each.name for each in models if not each.is_offered)
        return models
