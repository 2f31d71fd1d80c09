"""This module finds the Redis that takes writes now: alone, behind Sentinel, or as a cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import redis
import redis.asyncio
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import ExponentialWithJitterBackoff, NoBackoff
from redis.exceptions import ClusterError, ReadOnlyError, RedisClusterException

from ...errors import explained

_Result = TypeVar("_Result")

_SENTINEL = "redis+sentinel://"
_TIMEOUTS: dict[str, Any] = {"socket_timeout": 3, "socket_connect_timeout": 3}
_CONNECTIONS = 50
_SECONDS = 10  # for an operation, with its wait for a connection and all its retries
_PASSING_FAULTS: Any = (
    *(redis.ConnectionError, redis.TimeoutError, OSError),
    *(ReadOnlyError, ClusterError, RedisClusterException),
)
_RETRY = Retry(ExponentialWithJitterBackoff(cap=1, base=0.05), -1, _PASSING_FAULTS)


class RedisPrimary:
    """This follows the primary. Clients are typed Any, as redis-py's types ignore decoding."""

    def __init__(self, url: str) -> None:
        self._url, self._is_cluster = url, False
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._finding = asyncio.Lock()
        with explained("Can't use the Redis of --store"):
            self._address = self._find()
        self._client = self._connect()

    async def run(
        self, operation: Callable[[Any], Awaitable[_Result]], seconds: float = _SECONDS
    ) -> _Result:
        """Call `operation` with a client. It must be safe to repeat, with one key per command."""
        async with asyncio.timeout(seconds), self._turns:
            return await _RETRY.call_with_retry(lambda: operation(self._client), self._follow)

    async def close(self) -> None:
        await self._client.aclose()

    async def _follow(self, error: Exception) -> None:
        """Find the primary again, since after a failover the old one is gone or is a replica."""
        if self._is_cluster or self._finding.locked():  # a cluster's client follows by itself
            return
        async with self._finding:
            with suppress(redis.RedisError, OSError):
                address = await asyncio.to_thread(self._find)
                # The same name may now lead to another machine, but only for a new connection.
                if address != self._address or isinstance(error, ReadOnlyError):
                    old, self._address = self._client, address
                    self._client = self._connect()
                    await old.aclose()

    def _find(self) -> str:
        """Return the primary's URL. This call blocks."""
        if self._url.startswith(_SENTINEL):
            return _ask_sentinels(self._url)
        with redis.from_url(self._url, **_TIMEOUTS) as probe:
            probe.ping()
            about: Any = {}
            with suppress(redis.ResponseError):  # some hosts forbid the command
                about = probe.info()
        self._is_cluster = bool(about.get("cluster_enabled"))
        if about.get("master_link_status") == "up" and not self._is_cluster:
            return _at(self._url, about["master_host"], about["master_port"])
        return self._url

    def _connect(self) -> Any:
        options = _TIMEOUTS | {"decode_responses": True}
        if self._is_cluster:
            return redis.asyncio.RedisCluster.from_url(self._address, **options)
        return redis.asyncio.from_url(self._address, retry=Retry(NoBackoff(), 1), **options)


def _ask_sentinels(url: str) -> str:
    """Return the primary's URL, as the Sentinels in `url` report it.

    `url` has the form `redis+sentinel://[user:password@]host:port[,host:port]/name[/database]`.
    """
    given = urlsplit(url)
    login, at, hosts = given.netloc.rpartition("@")
    name, _, database = given.path.strip("/").partition("/")
    places = [parse_url(f"redis://{each}") for each in hosts.split(",")]
    password = parse_url(f"redis://{login}{at}localhost").get("password")
    for secret in dict.fromkeys((None, password)):  # a Sentinel may want the password, or none
        sentinels = redis.Sentinel(
            [(each["host"], each.get("port", 26379)) for each in places],
            sentinel_kwargs=_TIMEOUTS | {"password": secret, "retry": None},
        )
        with suppress(redis.ConnectionError):
            host, port = sentinels.discover_master(unquote(name))
            return _at(f"redis://{login}{at}localhost/{database}?{given.query}", host, port)
    raise redis.ConnectionError(f"no Sentinel knows a primary named {name}")


def _at(url: str, host: str, port: int) -> str:
    given = urlsplit(url)
    login, at, _ = given.netloc.rpartition("@")
    place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return given._replace(netloc=f"{login}{at}{place}").geturl()
