"""The gRPC process's handle on the engine process."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable

from tercet.errors import StartupError
from tercet_worker import ipc

# Idle threads must sleep. Ones that spin take the cores from the other services, and from other workers.
_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


class EngineClient(asyncio.Protocol):
    def __init__(self) -> None:
        self.ready: asyncio.Future[ipc.Ready] = asyncio.get_running_loop().create_future()
        self.gone = asyncio.Event()
        self.on_step: Callable[[ipc.Step], None] = lambda _: None
        self._unpacker = ipc.Unpacker()
        self._transport: asyncio.WriteTransport

    def send(self, message: ipc.Orders | ipc.Setup) -> None:
        if not self._transport.is_closing():
            self._transport.write(ipc.pack(message))

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            if isinstance(message, ipc.Step):
                self.on_step(message)
            elif not self.ready.done():
                (self.ready.set_exception if isinstance(message, StartupError) else self.ready.set_result)(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.gone.set()
        if not self.ready.done():
            self.ready.set_exception(StartupError("The engine died while loading; if it gave no reason, add memory."))

    @classmethod
    @contextlib.asynccontextmanager
    async def spawn(cls, setup: ipc.Setup, log_level: str) -> AsyncIterator["EngineClient"]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tercet_worker.engine_process", str(theirs.fileno()), log_level),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_ENVIRONMENT | dict(os.environ),
            )
        transport, client = await asyncio.get_running_loop().create_unix_connection(cls, sock=ours)
        client._transport = transport
        try:
            client.send(setup)
            yield client
        finally:
            client.ready.cancel()
            transport.abort()
            with contextlib.suppress(ProcessLookupError):
                process.kill()  # it holds nothing that needs saving
            await process.wait()
