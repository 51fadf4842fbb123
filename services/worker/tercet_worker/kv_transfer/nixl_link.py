"""Moves blocks between workers with NIXL. The sender writes a batch into a part of the receiver's registered memory.

gRPC still carries the requests and the checksums. So a write that comes late, into a part that has gone to another
call, costs only a recomputation.
"""

import asyncio
import contextlib
import mmap
import os
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tercet_worker.kv_transfer.host_memory import TransferFailed
from tercet_worker.kv_transfer.window import Window

_MAX_PEERS = 256
_POLL_S, _WRITE_S = 0.0005, 4


class Buffer(NamedTuple):
    address: int
    data: memoryview


class NixlLink:
    def __init__(self, window_bytes: int, *, loopback_only: bool) -> None:
        """Raises `ImportError` without NIXL, and other errors if it finds no way to transfer."""
        os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")  # it writes to standard output, and raises as well
        if loopback_only:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        import nixl
        import numpy as np

        # Its own thread would take a whole core, even when idle. So both ends poll it, during a write alone.
        self._agent = nixl.nixl_agent(secrets.token_hex(8), nixl.nixl_agent_config(enable_prog_thread=False))
        self._thread = ThreadPoolExecutor(1)  # an agent takes one call at a time
        self._memory = memoryview(mmap.mmap(-1, 2 * window_bytes, mmap.MAP_PRIVATE))
        self._base = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._agent.register_memory([(self._base, len(self._memory), 0, "")], "DRAM")
        self.metadata: bytes = self._agent.get_agent_metadata()
        self._receiving, self._sending = Window(window_bytes), Window(window_bytes)
        self._peers: OrderedDict[bytes, str] = OrderedDict()  # their names, by their metadata

    @contextlib.asynccontextmanager
    async def receiving(self, size: int) -> AsyncIterator[Buffer]:
        async with self._receiving.part(size) as start:
            yield self._buffer(len(self._memory) // 2 + start, size)

    async def poll(self) -> None:
        """For ever. Over TCP, another worker's write arrives only meanwhile."""
        while True:
            await self._call(self._agent.get_new_notifs)
            await asyncio.sleep(_POLL_S)

    def _buffer(self, start: int, size: int) -> Buffer:
        return Buffer(self._base + start, self._memory[start : start + size])

    async def write(self, blocks: Sequence[memoryview], metadata: bytes, address: int) -> None:
        """One batch, end to end."""
        async with self._sending.part(size := sum(map(len, blocks))) as start:
            buffer, handle = self._buffer(start, size), None
            try:
                handle = await self._call(self._begin, buffer, blocks, metadata, address)
                async with asyncio.timeout(_WRITE_S):
                    state = "PROC"
                    while state == "PROC":
                        await asyncio.sleep(_POLL_S)  # it has no way to signal
                        state = await self._call(self._agent.check_xfer_state, handle)
                if state != "DONE":
                    raise TransferFailed(state)
            except Exception as error:  # its own have no common base
                self._thread.submit(self._forget, metadata)
                raise TransferFailed(f"NIXL failed ({error!r})") from None
            finally:
                if handle:
                    self._thread.submit(handle.release)

    def _call(self, function: Any, *arguments: object) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _begin(self, buffer: Buffer, blocks: Sequence[memoryview], metadata: bytes, address: int) -> Any:
        agent, size = self._agent, 0
        for block in blocks:
            buffer.data[size : (size := size + len(block))] = block
        if metadata not in self._peers:
            self._peers[metadata] = agent.add_remote_agent(metadata)
        self._peers.move_to_end(metadata)
        if len(self._peers) > _MAX_PEERS:
            self._forget(next(iter(self._peers)))
        own, theirs = (agent.get_xfer_descs([(start, size, 0)], "DRAM") for start in (buffer.address, address))
        agent.transfer(handle := agent.initialize_xfer("WRITE", own, theirs, self._peers[metadata]))
        return handle

    def _forget(self, metadata: bytes) -> None:
        if name := self._peers.pop(metadata, None):
            self._agent.remove_remote_agent(name)
