"""This store keeps conversations in Redis, so several replicas can share it."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from .interface import Listed, Record, StaleRecordError, StoredTurn
from .redis_primary import RedisPrimary

_PREFIX = "earlyfill:v1:"  # the format's version
_BATCH = 1000
_SCAN_SECONDS = 120

# A conversation is one hash: owner, revision, length, and each turn under its position.
# A signed-in owner has a sorted set of conversation ids, by the time of their last save.
# Each script has one key, since a cluster may keep those two on different nodes.
_KEEP = """
if ARGV[1] == '0' then redis.call('PERSIST', KEYS[1]) else redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
return 1
"""  # noqa: E501
_SAVE = f"""
local keep_ms, owner, revision, position, turn = unpack(ARGV)
local stored = redis.call('HMGET', KEYS[1], 'revision', 'length', position)
if stored[1] == revision and stored[3] == turn then return 1 end -- a retry, after a lost answer
if (stored[1] or 0) + 1 ~= tonumber(revision) then return 0 end
redis.call('HSET', KEYS[1], 'owner', owner, 'revision', revision, 'length', position + 1, position, turn)
for later = position + 1, (stored[2] or 0) - 1 do redis.call('HDEL', KEYS[1], later) end
{_KEEP}"""  # noqa: E501
_INDEX = f"""
local keep_ms, id, now = unpack(ARGV)
redis.call('ZADD', KEYS[1], now, id)
if keep_ms ~= '0' then redis.call('ZREMRANGEBYSCORE', KEYS[1], '(0', now - keep_ms / 1000) end
{_KEEP}"""
_LOAD = "return {redis.call('HGETALL', KEYS[1]), redis.call('PTTL', KEYS[1])}"


def _index(owner: str) -> str:
    return f"{_PREFIX}owner:{hashlib.sha256(owner.encode()).hexdigest()}"


class RedisStore:
    def __init__(self, url: str, retention: float) -> None:
        self._primary = RedisPrimary(url)
        self._keep_ms = 0 if math.isinf(retention) else math.ceil(retention * 1000)
        self._indexing: asyncio.Task[None] | None = None

    async def load(self, conversation: str) -> Record | None:
        flat, left_ms = await self._script(_LOAD, _PREFIX + conversation)
        if not (fields := dict(zip(flat[::2], flat[1::2], strict=True))):
            return None
        turns = [fields[str(position)] for position in range(int(fields["length"]))]
        parsed = [StoredTurn.model_validate_json(turn) for turn in turns]
        expires = math.inf if left_ms < 0 else time.time() + left_ms / 1000
        return Record(fields["owner"], int(fields["revision"]), parsed, expires)

    async def save(self, conversation: str, record: Record) -> None:
        position, turn = len(record.turns) - 1, record.turns[-1].model_dump_json()
        arguments = self._keep_ms, record.owner, record.revision, position, turn
        if not await self._script(_SAVE, _PREFIX + conversation, *arguments):
            raise StaleRecordError
        if record.owner:  # if we crash before this, the next server's scan adds it
            index = _index(record.owner)
            await self._script(_INDEX, index, self._keep_ms, conversation, time.time())

    async def list_conversations(self, owner: str, count: int) -> list[Listed]:
        if not self._indexing or (self._indexing.done() and self._indexing.exception()):
            self._indexing = asyncio.create_task(self._index_unlisted_conversations())
        await asyncio.shield(self._indexing)
        index = _index(owner)
        while True:
            newest = await self._primary.run(lambda r: r.zrevrange(index, 0, count - 1, True))
            firsts = await self._batch([("HGET", _PREFIX + id, "0") for id, _ in newest])
            found = [(id, turn, at) for (id, at), turn in zip(newest, firsts, strict=True)]
            if not await self._batch([("ZREM", index, id) for id, turn, _ in found if not turn]):
                break
        parse = StoredTurn.model_validate_json
        return [Listed(id, parse(turn).title, at or None) for id, turn, at in found]

    async def saved_times(self) -> dict[str, float | None]:
        times: dict[str, float | None] = {}
        async for owners in self._owners():
            scores = await self._batch([("ZSCORE", _index(o), id) for id, o in owners.items()])
            times |= {id: at or None for id, at in zip(owners, scores, strict=True)}
        return times

    async def delete(self, conversation: str) -> None:
        await self._primary.run(lambda redis: redis.delete(_PREFIX + conversation))

    async def expire(self) -> None:
        """Do nothing, since Redis expires conversations itself."""

    async def check(self) -> None:
        await self._primary.run(lambda redis: redis.set("earlyfill:health", "", px=1))

    async def close(self) -> None:
        if self._indexing:
            self._indexing.cancel()
        await self._primary.close()

    async def _index_unlisted_conversations(self) -> None:
        """Index the conversations of the first release, which wrote no index or time of saving."""
        async for owners in self._owners():
            await self._batch([("ZADD", _index(o), "NX", 0, id) for id, o in owners.items() if o])

    async def _owners(self) -> AsyncIterator[dict[str, str]]:
        """Yield batches that map every conversation's id to its owner."""

        async def scan(redis: Any) -> list[str]:
            return [key async for key in redis.scan_iter(f"{_PREFIX}*", _BATCH, "hash")]

        keys = await self._primary.run(scan, _SCAN_SECONDS)
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            owners = await self._batch([("HGET", key, "owner") for key in batch])
            yield {k.removeprefix(_PREFIX): o or "" for k, o in zip(batch, owners, strict=True)}

    async def _script(self, script: str, key: str, *arguments: object) -> Any:
        return await self._primary.run(lambda redis: redis.eval(script, 1, key, *arguments))

    async def _batch(self, commands: Sequence[tuple[object, ...]]) -> Any:
        async def send(redis: Any) -> Any:
            async with redis.pipeline(transaction=False) as batch:
                for command in commands:
                    batch.execute_command(*command)
                return await batch.execute()

        return await self._primary.run(send)
