"""The loopback port on which `tercet serve` hears from its gateway. A call is a line of JSON, and so is its reply."""

import asyncio
import contextlib
import hmac
import json
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from tercet.cli.serve.updates import ModelUpdates
from tercet.runtime.errors import RequestError

_log = logging.getLogger(__name__)
_MAX_BYTES, _READ_S = 2 << 20, 60
_NOT_THE_GATEWAY = OSError, ValueError, LookupError, TypeError, RecursionError


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket, token: str, updates: ModelUpdates, started: asyncio.Event
) -> AsyncIterator[None]:
    """Changes wait until the command line's models have `started`."""
    actions: dict[str, Callable[..., Awaitable[dict[str, Any]]]] = {
        "sync": updates.sync,
        "add": updates.add,
        "remove": updates.remove,
        "set_weights": updates.set_weights,
    }

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(*_NOT_THE_GATEWAY):
            async with asyncio.timeout(_READ_S):
                call = json.loads(await reader.readline())
            if hmac.compare_digest(call["token"], token):
                if call["action"] != "sync":
                    await started.wait()
                writer.write(json.dumps(await _reply(actions[call["action"]], call["arguments"])).encode())

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        updates.spawn(answer(reader, writer))  # a task of asyncio's own making would be logged when it is cancelled

    server = await asyncio.start_server(accept, sock=listener, limit=_MAX_BYTES)
    try:
        yield
    finally:
        server.close()
        await updates.close()


async def _reply(action: Callable[..., Awaitable[dict[str, Any]]], arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return await action(**arguments)
    except RequestError as error:
        return {"status": error.status, "error": error.message}
    except Exception:
        _log.exception("A change of the models failed unexpectedly")
        return {"status": 500, "error": RequestError.unexpected().message}
