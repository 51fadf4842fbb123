"""Answers other workers: reads prompts for them, and sends them blocks."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from itertools import takewhile

from tercet.runtime.errors import InvalidRequest, Unavailable
from tercet.v1 import worker_pb2 as pb
from tercet_worker.engine.messages import RequestOutput
from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.kv_transfer.block_format import checksum
from tercet_worker.kv_transfer.host_memory import Slot, TransferFailed
from tercet_worker.kv_transfer.loader import BATCHES_AT_ONCE
from tercet_worker.kv_transfer.nixl_link import NixlLink
from tercet_worker.kv_transfer.tiers import Tiers

_log = logging.getLogger(__name__)
_HEARTBEAT_S = 1
_PIECE_BYTES, _HASH_BYTES = 1 << 20, 32
_MAX_NIXL_FAILURES = 256


class PeerService:
    def __init__(self, tiers: Tiers, nixl: NixlLink | None, is_stuck: Callable[[], bool]) -> None:
        self._tiers, self._nixl, self._is_stuck = tiers, nixl, is_stuck
        self._sending = asyncio.Semaphore(BATCHES_AT_ONCE)
        self._nixl_failed: set[bytes] = set()  # the metadata of the workers that get their blocks over gRPC instead

    async def report_progress(self, outputs: asyncio.Queue[RequestOutput]) -> AsyncGenerator[pb.PrefillProgress, None]:
        progress = pb.PrefillProgress()
        while True:
            yield progress
            try:
                async with asyncio.timeout(_HEARTBEAT_S):
                    output = await outputs.get()
            except TimeoutError:
                self._check_engine()
                continue
            if output.finish_reason:
                raise InvalidRequest(f"It cannot read the prompt: {output.error}.")
            progress.computed_tokens = output.num_computed
            progress.cached_tokens += output.cached_tokens

    async def send_blocks(self, request: pb.FetchBlocksRequest) -> AsyncGenerator[pb.BlockPiece, None]:
        names, pieces = self._names(request), asyncio.Queue[pb.BlockPiece | None](1)
        sending = asyncio.create_task(self._send(request, names, pieces))
        try:
            while True:
                try:
                    async with asyncio.timeout(_HEARTBEAT_S):
                        piece = await pieces.get()
                except TimeoutError:
                    self._check_engine()
                    piece = pb.BlockPiece()
                if piece is None or (sending.done() and sending.exception()):
                    await sending
                    return
                yield piece
        finally:
            sending.cancel()

    def _names(self, request: pb.FetchBlocksRequest) -> list[BlockName]:
        block_format, names = self._tiers.format, list(zip(request.groups, request.hashes, strict=False))
        are_names = all(group < len(block_format.spans) and len(one) == _HASH_BYTES for group, one in names)
        if not are_names or len(request.groups) != len(request.hashes):
            raise InvalidRequest("These are not the names of blocks.")
        return list(dict.fromkeys(names))

    async def _send(
        self, request: pb.FetchBlocksRequest, names: list[BlockName], pieces: asyncio.Queue[pb.BlockPiece | None]
    ) -> None:
        """The other worker's batches may be larger than this one's."""
        address = request.nixl_address
        for batch in self._tiers.format.batches(names):
            async with self._sending:
                with self._tiers.memory.holding() as held:
                    blocks = [slot.data for slot in await self._gather(batch, held)]
                    is_written = await self._write(blocks, request.nixl_metadata, address)
                    address += sum(map(len, blocks)) if is_written else 0
                    for name, block in zip(batch, blocks, strict=False):
                        starts = range(0, 0 if is_written else len(block), _PIECE_BYTES)
                        for start in starts[:-1]:
                            await pieces.put(pb.BlockPiece(data=bytes(block[start : start + _PIECE_BYTES])))
                        last = bytes(block[starts[-1] :]) if starts else b""
                        digest = checksum(self._tiers.format.between_workers, name, block)
                        await pieces.put(pb.BlockPiece(data=last, checksum=digest, is_written=is_written))
            if len(blocks) < len(batch):
                break
        await pieces.put(None)

    async def _gather(self, names: list[BlockName], held: list[Slot]) -> list[Slot]:
        found = await self._tiers.export(names, held)
        rest = [name for name in names if name not in found]
        found |= {name: slot for name, (slot, _) in zip(rest, await self._tiers.gather(rest, held), strict=False)}
        return [found[name] for name in takewhile(found.__contains__, names)]

    async def _write(self, blocks: list[memoryview], metadata: bytes, address: int) -> bool:
        if not (self._nixl and metadata and blocks) or metadata in self._nixl_failed:
            return False
        try:
            await self._nixl.write(blocks, metadata, address)
        except TransferFailed as failure:
            _log.warning("Sending a worker its blocks over gRPC from now on: %s", failure)
            if len(self._nixl_failed) == _MAX_NIXL_FAILURES:
                self._nixl_failed.pop()
            self._nixl_failed.add(metadata)
            return False
        return True

    def _check_engine(self) -> None:
        if self._is_stuck():
            raise Unavailable("Its engine is stuck.")
