"""Makes the nodes of a worker live and stop together. Each tells the other when to expect its next word."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tercet.runtime import lifecycle
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import WorkerSettings
from tercet.runtime.transport.health import Health
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.executor.nodes import Nodes, encode

_HEARTBEAT_S = 0.5
_MIN_SILENCE_S, _MAX_SILENCE_S = 2, 10
_MAX_REASON_LEN = 2000


@contextlib.asynccontextmanager
async def keep(
    nodes: Nodes, settings: WorkerSettings, engine: EngineClient, health: Health, shutdown: lifecycle.Shutdown
) -> AsyncIterator[None]:
    """Leave it before the engine stops, so that the other nodes hear why before they lose their ranks."""
    links = [_Link(node, settings, engine, health, shutdown) for node in nodes.links]
    tasks = [asyncio.create_task(link.run(nodes.links[link.node])) for link in links]
    failure = ""
    try:
        yield
    except StartupError as error:
        failure = str(error)
        raise
    finally:
        for task in tasks:
            task.cancel()
        planned = shutdown.requested.is_set() and not (failure or engine.failure)
        reason = None if planned else (failure or engine.failure or "Its log says why.")[:_MAX_REASON_LEN]
        for link in nodes.links.values():
            with contextlib.suppress(OSError):
                link.send(encode(stopped=reason))
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass
class _Link:
    node: int  # at the other end
    settings: WorkerSettings
    engine: EngineClient
    health: Health
    shutdown: lifecycle.Shutdown

    async def run(self, link: socket.socket) -> None:
        self._silent_s, self._limit_s = 0.0, self.settings.distributed_timeout_seconds
        reader, writer = await asyncio.open_connection(sock=link.dup())
        try:
            await lifecycle.first_of(self._listen(reader), self._beat(writer))
        finally:
            writer.close()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, ValueError):  # the second is also what the end of the stream gives
            while "stopped" not in (message := json.loads(await reader.readline())):
                self._silent_s, self._limit_s = 0, message["within_s"]
                if message["draining"] and self.node:
                    self.shutdown.begin()
            if reason := message["stopped"]:
                self.engine.fail(f"Node {self.node} has stopped: {reason}")
            elif self.node == 0:
                self.shutdown.stop_now()
        if not self.shutdown.urgent.is_set():
            self.engine.fail(f"Node {self.node} has gone.")

    async def _beat(self, writer: asyncio.StreamWriter) -> None:
        """Silence is counted in beats, so a pause of this process is not held against the other."""
        serving_s = min(max(self.settings.step_timeout, _MIN_SILENCE_S), _MAX_SILENCE_S)
        while self._silent_s <= self._limit_s:
            within_s = serving_s if self.health.started else self.settings.distributed_timeout_seconds
            writer.write(encode(within_s=within_s, draining=self.shutdown.requested.is_set()))
            await asyncio.sleep(_HEARTBEAT_S)
            self._silent_s += _HEARTBEAT_S
        self.engine.fail(f"Node {self.node} has been silent for {self._limit_s:g} s.")
