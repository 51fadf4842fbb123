"""How services reach Redis. Every key starts with a version prefix, and expires."""

from urllib.parse import quote

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

FAILURES = (RedisError, OSError)
_TIMEOUT_S = 0.5


def connect(url: str) -> Redis:
    """A client that gives up quickly, since its callers carry on without Redis. The one retry mends a stale socket."""
    retry = Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,))
    client: Redis = Redis.from_url(url, socket_timeout=_TIMEOUT_S, socket_connect_timeout=_TIMEOUT_S, retry=retry)
    return client


def key(kind: str, *names: str) -> str:
    """Names are escaped, so none can pass for another key's."""
    return ":".join(("tercet", "v1", kind, *(quote(name) for name in names)))
