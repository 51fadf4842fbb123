"""The gRPC process's handle on the engine: a process for each rank on this machine. All end as soon as one does."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.executor import ipc
from tercet_worker.executor.channel import ChannelProtocol, frame
from tercet_worker.executor.nodes import Nodes
from tercet_worker.kv_cache.spec import BlockName

_log = logging.getLogger(__name__)
# Idle threads must sleep. Ones that spin take the cores from the other services, and from other workers.
_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


@contextlib.contextmanager
def _connect_ranks(config: EngineConfig, nodes: Nodes) -> Iterator[list[ipc.RankInfo]]:
    """This machine's. Their file descriptors close on leaving, by when the ranks must have inherited them."""
    if len(ranks := config.local_ranks) == 1 and not nodes.network:
        yield [ipc.RankInfo()]
        return
    with contextlib.ExitStack() as stack:
        if nodes.network:
            rendezvous_fds = {0: stack.enter_context(nodes.listener).fileno()} if nodes.listener else {}
        else:
            rendezvous_fds = dict.fromkeys(ranks, stack.enter_context(tempfile.TemporaryFile()).fileno())
        peer_fds: dict[int, list[int]] = {rank: [] for rank in ranks}
        for rank in range(1, config.tensor_parallel_size) if 0 in ranks else ():
            for holder, end in zip((0, rank), socket.socketpair(), strict=True):
                peer_fds[holder].append(stack.enter_context(end).fileno())
        yield [ipc.RankInfo(rank, tuple(peer_fds[rank]), rendezvous_fds.get(rank), nodes.network) for rank in ranks]


class EngineClient:
    """Inputs and outputs pass through rank 0. The others say only that they are ready, or why they have failed."""

    program: tuple[str, ...] = ("-m", "tercet_worker.executor.engine_process")  # a benchmark replaces it

    def __init__(self, config: EngineConfig) -> None:
        self.ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        """An `EngineReady`; or on a node after the first, a `StageReady`."""
        self.failure = ""
        self.dead = asyncio.Event()
        self.outputs = asyncio.Queue[ipc.EngineOutput]()
        self._copies: dict[int, tuple[asyncio.Future[list[bool]], list[list[bool]]]] = {}  # with the ranks' answers
        self._copy_ids, self._first_stage_size = itertools.count(), config.tensor_parallel_size
        self._ranks = config.local_ranks
        self._has_several_ranks = len(self._ranks) * config.nnodes > 1
        self._ready_ranks: dict[int, object] = {}
        self._processes: list[asyncio.subprocess.Process] = []
        self._transports: list[asyncio.WriteTransport] = []

    @classmethod
    @contextlib.asynccontextmanager
    async def spawn(cls, init: ipc.EngineInit, nodes: Nodes) -> AsyncIterator["EngineClient"]:
        client = cls(init.config)
        try:
            with _connect_ranks(init.config, nodes) as ranks:
                for info in ranks:
                    await client._start(init, info)
            yield client
        finally:
            await client._stop()

    def send(self, message: ipc.EngineInput) -> None:
        if not (driver := self._transports[0]).is_closing():
            driver.write(frame(message))

    def copy_blocks(self, blocks: list[tuple[BlockName, int]], load_id: int = 0) -> asyncio.Future[list[bool]]:
        """As `BlockCopy`. The result says which were copied. Until then, their shared memory is the engine's."""
        done = asyncio.Future[list[bool]]()
        self._copies[copy_id := next(self._copy_ids)] = done, []
        self.send(ipc.EngineInput(copies=[ipc.BlockCopy(copy_id, blocks, load_id)]))
        return done

    async def _start(self, init: ipc.EngineInit, info: ipc.RankInfo) -> None:
        inherited = [fd for fd in (init.memory_fd, info.rendezvous_fd, *info.peer_fds) if fd is not None]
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
        await asyncio.sleep(0)  # uvloop sends it only at the loop's next turn, and the caller may block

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

    def fail(self, reason: str) -> None:
        """The worker cannot go on, for a reason in one or two sentences."""
        if self.dead.is_set():  # the first failure is the cause of any others
            return
        self.dead.set()
        self.failure = reason
        if self.ready.done():
            _log.error(reason)
        else:
            self.ready.set_exception(StartupError(reason))

    def _receive(self, rank: int, message: object) -> None:
        if self.dead.is_set():
            return
        if isinstance(message, ipc.EngineOutput):
            self.outputs.put_nowait(message)
        elif isinstance(message, ipc.BlocksCopied):
            done, answers = self._copies[message.id]
            answers.append(message.copied)
            if len(answers) == self._first_stage_size:
                del self._copies[message.id]
                done.set_result(list(map(all, zip(*answers, strict=True))))
        elif isinstance(message, ipc.EngineReady | ipc.StageReady):
            self._ready_ranks[rank] = message
            if len(self._ready_ranks) == len(self._ranks) and not self.ready.done():
                self.ready.set_result(self._ready_ranks[self._ranks[0]])
        else:
            self._report(rank, message)

    def _report(self, rank: int, reason: object) -> None:
        who = f"Rank {rank} of the engine" if self._has_several_ranks else "The engine"
        if isinstance(reason, ipc.EngineCrash):
            _log.error("%s failed\n%s", who, reason.traceback.rstrip())
        if self.ready.done():
            self.fail(f"{who} has stopped{f': {reason}' if isinstance(reason, StartupError) else '.'}")
        elif isinstance(reason, StartupError):
            self.fail(str(reason))
        else:
            self.fail(f"{who} died while loading; if it gave no reason, add memory.")
