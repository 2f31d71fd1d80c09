"""These are the steps on llama-server's slots that slot files take. None of them writes a reply."""

import hashlib
import os
import random
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from ...text import shared_length
from ...wire.interface import Json
from ..slot_records import Odds
from .client import Client
from .errors import EngineError

_NO_TOKEN = 2**31 - 1
_LIKELIEST = 8


class Probe(NamedTuple):
    reused: int
    odds: Odds


class LlamaSlots:
    def __init__(self, client: Client, model: str, is_early_build: bool = False) -> None:
        self._client, self._model, self.is_early_build = client, model, is_early_build

    async def has_folder(self) -> bool:
        """An unknown action is a 400 with --slot-save-path, and a 501 without."""
        try:
            await self._act(0, "none")
        except EngineError as error:
            if error.kind in ("down", "busy") and error.status != 501:
                raise
            return error.status == 400
        return False

    async def weights(self) -> str:
        """Return a mark that changes with the model's file, as far as that shows."""
        props = await self._client.json(f"/props?model={quote(self._model)}", is_slow=True)
        about = [props.get(name) for name in ("model_path", "model_ftype")]
        with suppress(OSError, TypeError, ValueError):  # it may be on another machine
            about += [(file := os.stat(about[0])).st_size, file.st_mtime_ns]  # noqa: PTH116
        return hashlib.sha256(ascii(about).encode()).hexdigest()[:16]

    async def tokens_of(self, prefix: str) -> list[int]:
        """Return those that stay the same when a word follows."""
        bare, longer = [
            (await self._post("/tokenize", content=text, add_special=True))["tokens"]
            for text in (prefix, f"{prefix}Why")
        ]
        return list(bare[: shared_length(bare, longer)])

    async def busy(self) -> dict[int, bool]:
        slots = await self._client.json(f"/slots?model={quote(self._model)}")
        return {each["id"]: each["is_processing"] for each in slots}

    async def cache(self, tokens: list[int], slot: int | None = None) -> tuple[int, int]:
        """Make a slot hold just these. Return that slot, and how many were there already."""
        answer = await self._complete(tokens, slot, n_predict=0)
        return answer["id_slot"], answer["timings"]["cache_n"]

    async def vacate(self, slot: int | None) -> int:
        """Displace a slot's prompt as any new one would, so that the engine keeps it in RAM."""
        return (await self.cache(_any_tokens(), slot))[0]

    async def keeps_displaced(self, slot: int) -> bool:
        """Find out whether the RAM cache is on. This vacates the slot."""
        await self.cache(first := _any_tokens(), slot)
        await self.vacate(slot)
        return (await self.cache(first + _any_tokens(), slot))[1] > 0

    async def copy_to_ram(self, tokens: list[int]) -> None:
        """Copy the prompt that starts with these to RAM, and leave it in a slot as well.

        The engine moves prompts between the two before it reads a request's tokens. So a request
        with an invalid token has that effect and no other. The first one fetches the prompt.
        """
        requests = [(None, tokens), *((slot, []) for slot in await self.busy())]
        for slot, start in requests:
            with suppress(EngineError):
                await self.cache([*start, _NO_TOKEN], slot)

    async def probe(self, tokens: list[int], slot: int) -> Probe:
        """Compute the last of these tokens, which depends on the weights and on all the cache."""
        # With a hybrid, an early build aborts at a later prompt that is exactly what a slot holds.
        limit = 1 + self.is_early_build
        answer = await self._complete(tokens, slot, n_predict=limit, n_probs=_LIKELIEST)
        likeliest = answer["completion_probabilities"][0]["top_logprobs"]
        odds = {each["id"]: each["logprob"] for each in likeliest if each["logprob"] is not None}
        return Probe(answer["timings"]["cache_n"], odds)

    async def save(self, slot: int, file: str) -> tuple[int, int]:
        """Return the file's tokens and its bytes."""
        answer = await self._act(slot, "save", filename=file)
        return answer["n_saved"], answer["n_written"]

    async def restore(self, slot: int, file: str) -> tuple[int, int]:
        answer = await self._act(slot, "restore", filename=file)
        return answer["n_restored"], answer["n_read"]

    async def erase(self, slot: int) -> None:
        await self._act(slot, "erase")

    async def empty(self, slot: int, file: str) -> bool:
        """No route deletes a file, so an erased slot is saved over it. Tell whether that worked."""
        await self.erase(slot)
        return (await self.save(slot, file))[0] == 0

    async def _complete(self, tokens: list[int], slot: int | None, **fields: int) -> Any:
        named: Json = {} if slot is None else {"id_slot": slot}
        return await self._post("/completion", prompt=tokens, temperature=0, **named, **fields)

    async def _act(self, slot: int, action: str, **fields: str) -> Any:
        return await self._post(f"/slots/{slot}?action={action}", **fields)

    async def _post(self, path: str, **fields: Any) -> Any:
        return await self._client.json(path, {"model": self._model, **fields}, is_slow=True)


def _any_tokens() -> list[int]:
    """Every vocabulary has these, and no prompt starts with them."""
    return random.sample(range(300, 1000), 4)
