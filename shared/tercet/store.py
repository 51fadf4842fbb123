"""How services reach Redis. Every key starts with a version prefix, and expires."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar
from urllib.parse import quote

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

_Reply = TypeVar("_Reply")
_TIMEOUT_S = 0.5


class StoreDown(Exception):
    """Redis failed or was slow. Callers carry on without it."""


def connect(url: str) -> Redis:
    """Make every call through `call`. The one retry mends a connection that Redis has closed."""
    # No socket timeout: the client would apply it with `wait_for`, which in Python 3.11 can swallow a cancellation.
    retry = Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,))
    client: Redis = Redis.from_url(url, socket_timeout=None, retry=retry)
    return client


async def call(command: Awaitable[_Reply]) -> _Reply:
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await command
    except (RedisError, OSError) as error:
        raise StoreDown(str(error) or f"no answer in {_TIMEOUT_S} s") from error


def key(kind: str, *names: str) -> str:
    """Names are escaped, so none can pass for another key's."""
    return ":".join(("tercet", "v1", kind, *(quote(name) for name in names)))
