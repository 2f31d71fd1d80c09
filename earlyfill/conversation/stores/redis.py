"""A store in Redis, which several replicas can share."""

import asyncio
import math
import time
from typing import Any

import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import ExponentialWithJitterBackoff

from ...errors import explained
from .interface import Record, StaleRecordError, StoredTurn

_PREFIX = "earlyfill:v1:"  # the format's version
_OPTIONS: dict[str, Any] = {"socket_timeout": 3, "socket_connect_timeout": 3}
_CONNECTIONS = 50
_SECONDS = 10  # for an operation, with its wait for a connection and all its retries
_BACKOFF = ExponentialWithJitterBackoff(cap=1, base=0.05)
_RETRIES = 12  # some four seconds, which covers a restart

# A conversation is one hash: owner, revision, length, and each turn under its position.
_SAVE = """
local owner, revision, position, turn, keep_ms = unpack(ARGV)
local stored = redis.call('HMGET', KEYS[1], 'revision', 'length', position)
if stored[1] == revision and stored[3] == turn then return 1 end -- a retry, after a lost answer
if (stored[1] or 0) + 1 ~= tonumber(revision) then return 0 end
redis.call('HSET', KEYS[1], 'owner', owner, 'revision', revision, 'length', position + 1, position, turn)
for later = position + 1, (stored[2] or 0) - 1 do redis.call('HDEL', KEYS[1], later) end
if keep_ms == '0' then redis.call('PERSIST', KEYS[1]) else redis.call('PEXPIRE', KEYS[1], keep_ms) end
return 1
"""  # noqa: E501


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
        self._redis = redis.asyncio.Redis.from_pool(pool)
        self._save = self._redis.register_script(_SAVE)
        self._keep_ms = 0 if math.isinf(retention) else math.ceil(retention * 1000)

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
        arguments = (record.owner, record.revision, position, turn, self._keep_ms)
        async with asyncio.timeout(_SECONDS):
            if not await self._save([_PREFIX + conversation], arguments):
                raise StaleRecordError

    async def delete(self, conversation: str) -> None:
        async with asyncio.timeout(_SECONDS):
            await self._redis.delete(_PREFIX + conversation)

    async def expire(self) -> None:
        """Redis does this itself."""

    async def close(self) -> None:
        await self._redis.aclose()
