"""How services reach Redis. Every key starts with a version prefix, and expires.

The client is imported where it is used: that takes a while, and most servers have no Redis.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RedisSettings

if TYPE_CHECKING:
    from redis.asyncio import Redis
    from redis.asyncio.connection import AbstractConnection

_Reply = TypeVar("_Reply")
_SENTINEL_PORT = 26379
_SLICES = 5
"""The timeout runs in slices, so that a stall of this process uses up only one, and does not pass for an outage."""


class RedisUnavailable(Exception):
    """Redis failed or was slow. Most callers carry on without it."""


class RedisStore:
    """Make every call on `redis` through `call`, and none that is unsafe to repeat."""

    def __init__(self, settings: RedisSettings) -> None:
        from redis.asyncio import Redis
        from redis.asyncio.connection import SSLConnection
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff
        from redis.exceptions import ConnectionError as RedisConnectionError
        from redis.exceptions import RedisError

        assert settings.redis_url
        self._timeout_s = settings.redis_timeout
        self._sentinels: list[Redis] = []
        # `call` keeps the time, so sockets need no timeout. The one retry mends a connection that Redis has closed.
        retry = Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,))
        options: dict[str, Any] = {"socket_timeout": None, "retry": retry, "password": settings.redis_password}
        try:
            _check_url(settings.redis_url)
            if "+sentinel" in urlsplit(settings.redis_url).scheme:
                self.redis = self._through_sentinels(settings.redis_url, options)
            else:
                self.redis = Redis.from_url(settings.redis_url, **options)
            pool = self.redis.connection_pool
            connection = pool.connection_class(**pool.connection_kwargs)  # connects to nothing, but checks the options
            if isinstance(connection, SSLConnection):
                connection.ssl_context.get()
        except OSError as error:
            raise StartupError(f"--redis-url names TLS files that cannot be loaded ({error.strerror}).") from None
        except (ValueError, TypeError, RedisError) as error:
            malformed = "it is malformed; percent-encode any / ? # or @ in a password"
            reason = "it has an unknown option" if isinstance(error, TypeError) else malformed
            raise StartupError(f"--redis-url is refused: {reason}.") from None  # the cause may quote the password

    async def call(self, command: Awaitable[_Reply]) -> _Reply:
        from redis.exceptions import RedisError, ResponseError

        attempt = asyncio.ensure_future(command)
        try:
            for _ in range(_SLICES):
                await asyncio.wait([attempt], timeout=self._timeout_s / _SLICES)
                if attempt.done():
                    return attempt.result()
        except (RedisError, OSError) as error:
            # It may have been demoted, and its name may lead to the new master by now. Any refusal counts, since before
            # Redis 7 one that a script meets comes with no code.
            if isinstance(error, ResponseError):
                with contextlib.suppress(RedisError, OSError):
                    await self.redis.connection_pool.disconnect(inuse_connections=False)
            raise RedisUnavailable(str(error) or type(error).__name__) from error
        finally:
            attempt.cancel()
        raise RedisUnavailable(f"no answer in {self._timeout_s} s")

    async def aclose(self) -> None:
        for client in (self.redis, *self._sentinels):
            await client.aclose()

    def _through_sentinels(self, url: str, options: dict[str, Any]) -> "Redis":
        """`redis+sentinel://[USER:PASSWORD@]HOST[:PORT][,HOST...]/MASTER[/DB][?sentinel_password=...]`"""
        from redis.asyncio import Sentinel
        from redis.asyncio.connection import parse_url

        parts = urlsplit(url)
        login, at, hosts = parts.netloc.rpartition("@")
        master, _, database = parts.path.strip("/").partition("/")
        addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
        if not all(address.hostname for address in addresses):
            raise ValueError
        url_options: dict[str, Any] = dict(parse_url(f"redis://{login}{at}unused/{database}?{parts.query}"))
        del url_options["host"]
        sentinel_login = {name: url_options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        tls = {name: value for name, value in url_options.items() if name.startswith("ssl_")}
        if parts.scheme.startswith("rediss"):
            tls["ssl"] = True
        # A sentinel that hangs must leave time to ask the next.
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), self._timeout_s / 3)
        sentinel = Sentinel(
            [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses],
            sentinel_kwargs=sentinel_login | tls | timeouts,
        )
        self._sentinels = sentinel.sentinels
        client: Redis = sentinel.master_for(unquote(master), **options | url_options | tls)
        return client


class FrequentScript:
    """A script that keeps a connection between its runs. The client's pool and its layers around a command take longer
    than Redis does to answer, so they are used only to connect, and to recover. Run it through `RedisStore.call`."""

    def __init__(self, store: RedisStore, text: str) -> None:
        from redis.exceptions import ConnectionError as RedisConnectionError
        from redis.exceptions import NoScriptError

        self._recoverable = NoScriptError, RedisConnectionError
        self._pool, self._script = store.redis.connection_pool, store.redis.register_script(text)
        self._idle: list[AbstractConnection] = []

    async def __call__(self, keys: Sequence[str], arguments: Sequence[bytes | str | int]) -> Any:
        connection = self._idle.pop() if self._idle else await self._pool.get_connection()  # type: ignore[no-untyped-call]
        is_sound = False
        try:
            with contextlib.suppress(*self._recoverable):
                await connection.send_command("EVALSHA", self._script.sha, len(keys), *keys, *arguments)
                reply = await connection.read_response()
                is_sound = not connection.should_reconnect()
                return reply
        finally:
            if is_sound:
                self._idle.append(connection)
            else:
                await connection.disconnect(nowait=True)
                await self._pool.release(connection)
        return await self._script(keys, arguments)


def _check_url(url: str) -> None:
    """The client would take a URL with no host for localhost, and ignore a database that is not a number."""
    parts = urlsplit(url)
    if parts.scheme == "unix":
        is_complete = bool(parts.path)
    else:
        master = "/[^/@]+" if "+sentinel" in parts.scheme else ""
        host = parts.netloc.rpartition("@")[2].partition(":")[0]
        is_complete = bool(host and re.fullmatch(rf"{master}(/\d*)?", parts.path))
    if parts.fragment or not is_complete:
        raise ValueError


def key(kind: str, *names: str) -> str:
    """Names are escaped, so none can pass for another key's."""
    return ":".join(("tercet", "v1", kind, *(quote(name) for name in names)))
