"""A store in Redis, which several replicas can share."""

import math
from typing import Any

import redis
import redis.asyncio

from ...errors import explained
from .interface import Record, StaleRecordError, StoredTurn

_PREFIX = "earlyfill:v1:"  # the format's version
_OPTIONS: dict[str, Any] = {"socket_timeout": 5, "socket_connect_timeout": 3}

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
        self._redis = redis.asyncio.from_url(url, decode_responses=True, **_OPTIONS)
        self._save = self._redis.register_script(_SAVE)
        self._keep_ms = 0 if math.isinf(retention) else math.ceil(retention * 1000)

    async def load(self, conversation: str) -> Record | None:
        fields: Any = await self._redis.hgetall(_PREFIX + conversation)
        if not fields:
            return None
        turns = [fields[str(position)] for position in range(int(fields["length"]))]
        parsed = [StoredTurn.model_validate_json(turn) for turn in turns]
        return Record(fields["owner"], int(fields["revision"]), parsed)

    async def save(self, conversation: str, record: Record) -> None:
        position, turn = len(record.turns) - 1, record.turns[-1].model_dump_json()
        arguments = (record.owner, record.revision, position, turn, self._keep_ms)
        if not await self._save([_PREFIX + conversation], arguments):
            raise StaleRecordError

    async def delete(self, conversation: str) -> None:
        await self._redis.delete(_PREFIX + conversation)

    async def expire(self) -> None:
        """Redis does this itself."""

    async def close(self) -> None:
        await self._redis.aclose()
