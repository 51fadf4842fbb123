"""The gRPC process's handle on the engine: one process for each rank, which all end as soon as one does."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from functools import partial

from tercet.runtime.errors import StartupError
from tercet_worker.executor import ipc
from tercet_worker.executor.channel import ChannelProtocol, frame

_log = logging.getLogger(__name__)
# Idle threads must sleep. Ones that spin take the cores from the other services, and from other workers.
_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


@contextlib.contextmanager
def _connect_ranks(size: int) -> Iterator[list[ipc.RankInfo]]:
    """Their file descriptors close on leaving, by when the ranks must have inherited them."""
    if size == 1:
        yield [ipc.RankInfo()]
        return
    with contextlib.ExitStack() as stack:
        rendezvous_fd = stack.enter_context(tempfile.TemporaryFile()).fileno()
        pairs = [[stack.enter_context(end).fileno() for end in socket.socketpair()] for _ in range(1, size)]
        driver = ipc.RankInfo(0, tuple(near for near, _ in pairs), rendezvous_fd)
        yield [driver, *(ipc.RankInfo(rank, (far,), rendezvous_fd) for rank, (_, far) in enumerate(pairs, 1))]


class EngineClient:
    """Inputs and outputs pass through rank 0. The others say only that they are ready, or why they have failed."""

    program: tuple[str, ...] = ("-m", "tercet_worker.executor.engine_process")  # a benchmark replaces it

    def __init__(self, size: int) -> None:
        self.ready: asyncio.Future[ipc.EngineReady] = asyncio.get_running_loop().create_future()
        self.dead = asyncio.Event()
        self.outputs = asyncio.Queue[ipc.EngineOutput]()
        self._size = size
        self._ready_ranks: dict[int, ipc.EngineReady] = {}
        self._processes: list[asyncio.subprocess.Process] = []
        self._transports: list[asyncio.WriteTransport] = []

    @classmethod
    @contextlib.asynccontextmanager
    async def spawn(cls, init: ipc.EngineInit) -> AsyncIterator["EngineClient"]:
        client = cls(size := init.config.tensor_parallel_size)
        try:
            with _connect_ranks(size) as ranks:
                for info in ranks:
                    await client._start(init, info)
            yield client
        finally:
            await client._stop()

    def send(self, message: ipc.EngineInput) -> None:
        if not (driver := self._transports[0]).is_closing():
            driver.write(frame(message))

    async def _start(self, init: ipc.EngineInit, info: ipc.RankInfo) -> None:
        inherited = [] if info.rendezvous_fd is None else [info.rendezvous_fd, *info.peer_fds]
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", *self.program, str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,  # it closes when this process dies, which ends that one
                pass_fds=[theirs.fileno(), *inherited],
                env=_ENVIRONMENT | dict(os.environ),
            )
        self._processes.append(process)
        connection = ChannelProtocol(partial(self._receive, info.rank))
        transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=ours)
        self._transports.append(transport)
        transport.write(frame((init, info)))

    async def _stop(self) -> None:
        self.dead.set()
        self.ready.cancel()
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()  # it holds nothing that needs saving
        for transport in self._transports:
            transport.abort()
        for process in self._processes:
            await process.wait()

    def _receive(self, rank: int, message: object) -> None:
        if self.dead.is_set():  # the first failure is the cause of any others
            return
        if isinstance(message, ipc.EngineOutput):
            self.outputs.put_nowait(message)
        elif isinstance(message, ipc.EngineReady):
            self._ready_ranks[rank] = message
            if len(self._ready_ranks) == self._size and not self.ready.done():
                self.ready.set_result(self._ready_ranks[0])
        else:
            self._fail(rank, message)

    def _fail(self, rank: int, reason: object) -> None:
        self.dead.set()
        who = f"Rank {rank} of the engine" if self._size > 1 else "The engine"
        if isinstance(reason, ipc.EngineCrash):
            _log.error("%s failed\n%s", who, reason.traceback.rstrip())
        elif self.ready.done():
            _log.error("%s has stopped%s", who, f": {reason}" if reason else "")
        if not self.ready.done():
            unexplained = StartupError(f"{who} died while loading; if it gave no reason, add memory.")
            self.ready.set_exception(reason if isinstance(reason, StartupError) else unexplained)
