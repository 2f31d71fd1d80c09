"""A store in Redis, which several replicas can share."""

import asyncio
import hashlib
import math
import time
from collections.abc import Sequence
from typing import Any

import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import ExponentialWithJitterBackoff

from ...errors import explained
from .interface import Listed, Record, StaleRecordError, StoredTurn

_PREFIX = "earlyfill:v1:"  # the format's version
_OPTIONS: dict[str, Any] = {"socket_timeout": 3, "socket_connect_timeout": 3}
_CONNECTIONS = 50
_SECONDS = 10  # for an operation, with its wait for a connection and all its retries
_BACKOFF = ExponentialWithJitterBackoff(cap=1, base=0.05)
_RETRIES = 12  # some four seconds, which covers a restart

# A conversation is one hash: owner, revision, length, and each turn under its position.
# A signed-in owner has a sorted set of conversation ids, by the time of their last save.
_SAVE = """
local owner, revision, position, turn, keep_ms, id, now = unpack(ARGV)
local stored = redis.call('HMGET', KEYS[1], 'revision', 'length', position)
if stored[1] == revision and stored[3] == turn then return 1 end -- a retry, after a lost answer
if (stored[1] or 0) + 1 ~= tonumber(revision) then return 0 end
redis.call('HSET', KEYS[1], 'owner', owner, 'revision', revision, 'length', position + 1, position, turn)
for later = position + 1, (stored[2] or 0) - 1 do redis.call('HDEL', KEYS[1], later) end
if KEYS[2] then
  redis.call('ZADD', KEYS[2], now, id)
  if keep_ms ~= '0' then redis.call('ZREMRANGEBYSCORE', KEYS[2], '(0', now - keep_ms / 1000) end
end
for _, key in ipairs(KEYS) do
  if keep_ms == '0' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, keep_ms) end
end
return 1
"""  # noqa: E501


def _index(owner: str) -> str:
    return f"{_PREFIX}owner:{hashlib.sha256(owner.encode()).hexdigest()}"


class RedisStore:
    def __init__(self, url: str, retention: float) -> None:
        with explained("Can't use the Redis of --store"), redis.from_url(url, **_OPTIONS) as probe:
            probe.ping()
        pool = redis.asyncio.BlockingConnectionPool.from_url(
            url,
            max_connections=_CONNECTIONS,
            retry=Retry(_BACKOFF, _RETRIES, (redis.ConnectionError, redis.TimeoutError, OSError)),
            decode_responses=True,
            **_OPTIONS,
        )
        self._redis: Any = redis.asyncio.Redis.from_pool(pool)  # its types ignore the decoding
        self._save = self._redis.register_script(_SAVE)
        self._keep_ms = 0 if math.isinf(retention) else math.ceil(retention * 1000)
        self._indexing: asyncio.Task[None] | None = None

    async def load(self, conversation: str) -> Record | None:
        key = _PREFIX + conversation
        async with asyncio.timeout(_SECONDS), self._redis.pipeline() as both:
            both.hgetall(key)
            both.pttl(key)
            fields, left_ms = await both.execute()
        if not fields:
            return None
        turns = [fields[str(position)] for position in range(int(fields["length"]))]
        parsed = [StoredTurn.model_validate_json(turn) for turn in turns]
        expires = math.inf if left_ms < 0 else time.time() + left_ms / 1000
        return Record(fields["owner"], int(fields["revision"]), parsed, expires)

    async def save(self, conversation: str, record: Record) -> None:
        position, turn = len(record.turns) - 1, record.turns[-1].model_dump_json()
        keys = [_PREFIX + conversation, *([_index(record.owner)] if record.owner else [])]
        arguments = (record.owner, record.revision, position, turn, self._keep_ms)
        async with asyncio.timeout(_SECONDS):
            if not await self._save(keys, (*arguments, conversation, time.time())):
                raise StaleRecordError

    async def list_conversations(self, owner: str, count: int) -> list[Listed]:
        if not self._indexing or (self._indexing.done() and self._indexing.exception()):
            self._indexing = asyncio.create_task(self._index_older_conversations())
        async with asyncio.timeout(_SECONDS):
            await asyncio.shield(self._indexing)
            while True:
                newest = await self._redis.zrevrange(_index(owner), 0, count - 1, withscores=True)
                firsts = await self._field("0", [_PREFIX + id for id, _ in newest])
                found = [(id, turn, at) for (id, at), turn in zip(newest, firsts, strict=True)]
                if not (gone := [id for id, turn, _ in found if not turn]):
                    break
                await self._redis.zrem(_index(owner), *gone)
        parse = StoredTurn.model_validate_json
        return [Listed(id, parse(turn).title, at or None) for id, turn, at in found]

    async def saved_times(self) -> dict[str, float | None]:
        keys = [key async for key in self._redis.scan_iter(f"{_PREFIX}*", 1000, "hash")]
        ids = [key.removeprefix(_PREFIX) for key in keys]
        async with self._redis.pipeline(transaction=False) as batch:
            for id, owner in zip(ids, await self._field("owner", keys), strict=True):
                batch.zscore(_index(owner), id)
            return {id: at or None for id, at in zip(ids, await batch.execute(), strict=True)}

    async def delete(self, conversation: str) -> None:
        async with asyncio.timeout(_SECONDS):
            await self._redis.delete(_PREFIX + conversation)

    async def expire(self) -> None:
        """Redis does this itself."""

    async def close(self) -> None:
        if self._indexing:
            self._indexing.cancel()
        await self._redis.aclose()

    async def _index_older_conversations(self) -> None:
        """The first release wrote no index, and no time of saving."""
        cursor = None
        while cursor != 0:
            cursor, keys = await self._redis.scan(cursor or 0, f"{_PREFIX}*", 1000, "hash")
            async with self._redis.pipeline(transaction=False) as batch:
                for key, owner in zip(keys, await self._field("owner", keys), strict=True):
                    if owner:
                        batch.zadd(_index(owner), {key.removeprefix(_PREFIX): 0}, nx=True)
                await batch.execute()

    async def _field(self, name: str, keys: Sequence[str]) -> Sequence[str]:
        async with self._redis.pipeline(transaction=False) as batch:
            for key in keys:
                batch.hget(key, name)
            return [each or "" for each in await batch.execute()]
