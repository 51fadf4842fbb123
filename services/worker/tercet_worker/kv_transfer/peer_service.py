"""Answers other workers: reads prompts for them, and sends them blocks."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from itertools import takewhile
from typing import TypeVar

from tercet.runtime.errors import InvalidRequest, Unavailable
from tercet.v1 import worker_pb2 as pb
from tercet_worker.engine.messages import RequestOutput
from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.kv_transfer.block_format import checksum
from tercet_worker.kv_transfer.host_memory import Slot, TransferFailed
from tercet_worker.kv_transfer.nixl_link import NixlLink
from tercet_worker.kv_transfer.tiers import Tiers
from tercet_worker.kv_transfer.window import Window

_log = logging.getLogger(__name__)
_HEARTBEAT_S, _UNREAD_S = 1, 3
_PIECE_BYTES, _HASH_BYTES = 1 << 20, 32
_MAX_NIXL_FAILURES = 256
_Item = TypeVar("_Item")
_Heartbeat = TypeVar("_Heartbeat")
_Pieces = asyncio.Queue[pb.BlockPiece | None]


class PeerService:
    def __init__(self, tiers: Tiers, nixl: NixlLink | None, is_stuck: Callable[[], bool]) -> None:
        self._tiers, self._nixl, self._is_stuck = tiers, nixl, is_stuck
        self._sending = Window(tiers.format.window_bytes)
        self._nixl_failed: set[bytes] = set()  # the metadata of the workers that get their blocks over gRPC instead

    async def report_progress(self, outputs: asyncio.Queue[RequestOutput]) -> AsyncGenerator[pb.PrefillProgress, None]:
        progress = pb.PrefillProgress()
        while True:
            yield progress
            if (output := await self._next_or(None, outputs)) is None:
                continue
            if output.finish_reason:
                raise InvalidRequest(f"It cannot read the prompt: {output.error}.")
            progress.computed_tokens = output.num_computed
            progress.cached_tokens += output.cached_tokens

    async def send_blocks(self, request: pb.FetchBlocksRequest) -> AsyncGenerator[pb.BlockPiece, None]:
        names, pieces = self._names(request), _Pieces(1)

        async def send() -> None:
            with contextlib.suppress(TimeoutError, TransferFailed):  # the other worker then computes the rest
                await self._send(request, names, pieces)
            await pieces.put(None)

        sending = asyncio.create_task(send())
        try:
            while not (sending.done() and pieces.empty()):
                if (piece := await self._next_or(pb.BlockPiece(), pieces)) is None:
                    break
                yield piece
            await sending
        finally:
            sending.cancel()

    def _names(self, request: pb.FetchBlocksRequest) -> list[BlockName]:
        block_format, names = self._tiers.format, list(zip(request.groups, request.hashes, strict=False))
        are_names = all(group < len(block_format.spans) and len(one) == _HASH_BYTES for group, one in names)
        if not are_names or len(request.groups) != len(request.hashes):
            raise InvalidRequest("These are not the names of blocks.")
        return list(dict.fromkeys(names))

    async def _send(self, request: pb.FetchBlocksRequest, names: list[BlockName], pieces: _Pieces) -> None:
        """The other worker's batches may be larger than this one's."""
        address = request.nixl_address
        for batch in self._tiers.format.batches(names):
            async with self._sending.part(self._tiers.format.bytes_of(batch)):
                with self._tiers.memory.holding() as held:
                    blocks = [slot.data for slot in await self._gather(batch, held)]
                    is_written = await self._write(blocks, request.nixl_metadata, address, pieces)
                    address += sum(map(len, blocks)) if is_written else 0
                    for name, block in zip(batch, blocks, strict=False):
                        for piece in self._pieces(name, block, is_written=is_written):
                            await _put(pieces, piece)
            if len(blocks) < len(batch):
                return

    def _pieces(self, name: BlockName, block: memoryview, *, is_written: bool) -> Iterator[pb.BlockPiece]:
        rest, digest = block[: 0 if is_written else None], checksum(self._tiers.format.between_workers, name, block)
        while len(rest) > _PIECE_BYTES:
            yield pb.BlockPiece(data=bytes(rest[:_PIECE_BYTES]))
            rest = rest[_PIECE_BYTES:]
        yield pb.BlockPiece(data=bytes(rest), checksum=digest, is_written=is_written)

    async def _gather(self, names: list[BlockName], held: list[Slot]) -> list[Slot]:
        found = await self._tiers.export(names, held)
        rest = [name for name in names if name not in found]
        found |= {name: slot for name, (slot, _) in zip(rest, await self._tiers.gather(rest, held), strict=False)}
        return [found[name] for name in takewhile(found.__contains__, names)]

    async def _write(self, blocks: list[memoryview], metadata: bytes, address: int, pieces: _Pieces) -> bool:
        if not (self._nixl and metadata and blocks) or metadata in self._nixl_failed:
            return False
        await _put(pieces, pb.BlockPiece(is_about_to_write=True))
        try:
            await self._nixl.write(blocks, metadata, address)
        except TransferFailed as failure:
            _log.warning("Sending a worker its blocks over gRPC from now on: %s", failure)
            if len(self._nixl_failed) == _MAX_NIXL_FAILURES:
                self._nixl_failed.pop()
            self._nixl_failed.add(metadata)
            return False
        return True

    async def _next_or(self, heartbeat: _Heartbeat, queue: asyncio.Queue[_Item]) -> _Item | _Heartbeat:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                return await queue.get()
        if self._is_stuck():
            raise Unavailable("Its engine is stuck.")
        return heartbeat


async def _put(pieces: _Pieces, piece: pb.BlockPiece) -> None:
    async with asyncio.timeout(_UNREAD_S):  # a frozen worker must not keep the others waiting
        await pieces.put(piece)
