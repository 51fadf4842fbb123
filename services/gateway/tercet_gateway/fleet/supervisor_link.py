"""A gateway's link to a `tercet serve` whose models can change. Each call is a line of JSON, and so is its reply."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from typing import Any

import orjson

from tercet.runtime.errors import Conflict, InvalidRequest, NotFound, RequestError, Unavailable
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.spec import MAX_BYTES, FleetSpec

_SYNC_S = 0.25
_ERRORS = {error.status: error for error in (InvalidRequest, NotFound, Conflict, Unavailable)}


class SupervisorLink:
    def __init__(self, port: int, token: str, fleet: Fleet, in_use: Callable[[], Collection[str]]) -> None:
        """`in_use` gives the served names that running requests have chosen."""
        self._port, self._token, self._fleet, self._in_use = port, token, fleet, in_use
        self._revision = -1

    async def follow(self) -> None:
        while True:
            with contextlib.suppress(Unavailable):  # then this process is about to be stopped too
                await self._sync()
            await asyncio.sleep(_SYNC_S)

    async def change(self, action: str, **arguments: Any) -> dict[str, Any]:
        """Returns once it is in force here. It goes on if the caller gives up."""
        reply = await self._call(action, arguments)
        await self._sync()
        return reply

    async def _sync(self) -> None:
        """Says what has become of the models that are loading or draining, and learns of any change."""
        hidden = self._fleet.spec.hidden
        ready, in_use = list(filter(self._fleet.healthy, hidden)), list(self._in_use()) if hidden else []
        reply = await self._call("sync", {"revision": self._revision, "ready": ready, "in_use": in_use})
        if reply["revision"] > self._revision:
            self._revision = reply["revision"]
            self._fleet.apply(FleetSpec.model_validate(reply["spec"]))

    async def _call(self, action: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if len(line := orjson.dumps({"token": self._token, "action": action, "arguments": arguments})) > MAX_BYTES:
            raise InvalidRequest(f"A change is at most {MAX_BYTES >> 20} MiB.")
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            with contextlib.closing(writer):
                writer.write(line + b"\n")
                reply: dict[str, Any] = orjson.loads(await reader.read())
        except (OSError, orjson.JSONDecodeError):
            raise Unavailable("The server is stopping.") from None
        if "error" in reply:
            raise _ERRORS.get(reply["status"], RequestError)(reply["error"])
        return reply
