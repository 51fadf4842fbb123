"""Calls on other workers: to read a prompt, and to send blocks."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import grpc

from tercet.runtime.transport import rpc
from tercet.runtime.transport.channels import ChannelFactory
from tercet.v1 import worker_pb2 as pb
from tercet.v1.worker_pb2_grpc import WorkerStub
from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.kv_transfer.block_format import checksum
from tercet_worker.kv_transfer.host_memory import Slot, TransferFailed
from tercet_worker.kv_transfer.nixl_link import Buffer, NixlLink

_log = logging.getLogger(__name__)
_Message = TypeVar("_Message")
_SILENT_S, _FETCH_S = 5, 60
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 600
_MAX_PEERS = 256


class _Refused(TransferFailed):
    """The fault lies with one request, and not with the other worker."""


@dataclass
class Peer:
    channel: grpc.aio.Channel
    num_calls: int = 0
    num_failures: int = 0  # in a row
    retry_at: float = 0.0


class PeerClient:
    """A worker that fails is left alone for a second, and for twice as long after each further failure."""

    def __init__(self, channels: ChannelFactory, format_digest: str, nixl: NixlLink | None) -> None:
        self._channels, self._digest, self._nixl = channels, format_digest, nixl
        self._peers: OrderedDict[tuple[str, str], Peer] = OrderedDict()  # by `_key`, least recently used first
        self.nixl_blocks = 0

    def is_paused(self, source: pb.BlockSource) -> bool:
        return (peer := self._peers.get(_key(source))) is not None and time.monotonic() < peer.retry_at

    async def prefill(self, sequence: pb.Sequence) -> AsyncGenerator[pb.PrefillProgress, None]:
        """It has no end. The other worker holds the blocks until this is closed."""
        source, own = sequence.source, pb.Sequence(sampling=pb.Sampling(), priority=sequence.priority)
        own.prompt_token_ids.extend([*sequence.prompt_token_ids, *sequence.output_token_ids])
        own.cache_scope, own.adapter = sequence.cache_scope, sequence.adapter
        own.share.CopyFrom(sequence.share)
        if source.HasField("staged_id"):
            own.staged_id = source.staged_id
        with self._calling(source) as stub:
            request = pb.PrefillRequest(worker_id=source.worker_id, stream_id=source.stream_id, sequence=own)
            async with contextlib.aclosing(_messages(stub.Prefill(request))) as messages:
                async for progress in messages:
                    yield progress
            raise TransferFailed("it has stopped reading the prompt")

    async def fetch(self, source: pb.BlockSource, names: Sequence[BlockName], slots: Sequence[Slot]) -> int:
        """One batch. Returns how many it has got, up to the first that the other worker lacks."""
        request = pb.FetchBlocksRequest(worker_id=source.worker_id)
        request.groups.extend(group for group, _ in names)
        request.hashes.extend(digest for _, digest in names)
        size = sum(len(slot.data) for slot in slots)
        async with self._nixl.receiving(size) if self._nixl else contextlib.nullcontext() as buffer:
            if self._nixl and buffer:
                request.nixl_metadata, request.nixl_address = self._nixl.metadata, buffer.address
            with self._calling(source) as stub:
                async with contextlib.aclosing(_messages(stub.FetchBlocks(request, timeout=_FETCH_S))) as pieces:
                    count = await self._receive(pieces, names, slots, buffer)
                self._peers[_key(source)].num_failures = 0
                return count

    async def _receive(
        self,
        pieces: AsyncIterator[pb.BlockPiece],
        names: Sequence[BlockName],
        slots: Sequence[Slot],
        buffer: Buffer | None,
    ) -> int:
        count = filled = in_buffer = 0
        async for piece in pieces:
            if piece.is_about_to_write and self._nixl:
                piece = await _next_of_a_block(pieces, self._nixl)
            data: bytes | memoryview = piece.data
            if not (data or piece.checksum):
                continue
            if count == len(slots) or filled + len(data) > len(block := slots[count].data):
                raise TransferFailed("it sent more than was asked for")
            if piece.is_written and buffer:
                data = buffer.data[in_buffer : (in_buffer := in_buffer + len(block))]
                self.nixl_blocks += 1
            block[filled : (filled := filled + len(data))] = data
            if piece.checksum:
                if piece.checksum != checksum(self._digest, names[count], block):
                    raise TransferFailed("a block does not match its checksum")
                count, filled = count + 1, 0
        return count

    @contextlib.contextmanager
    def _calling(self, source: pb.BlockSource) -> Iterator[Any]:
        if (peer := self._peers.get(_key(source))) is None:
            peer = self._peers[_key(source)] = Peer(self._channels.open(source.address, source.host))
        self._peers.move_to_end(_key(source))
        if len(self._peers) > _MAX_PEERS and not next(iter(self._peers.values())).num_calls:
            closing = self._peers.popitem(last=False)[1].channel.__aexit__(None, None, None)
            asyncio.ensure_future(closing).add_done_callback(asyncio.Future.exception)
        peer.num_calls += 1
        try:
            yield WorkerStub(peer.channel)
        except TransferFailed as failure:
            # The calls that were under way count as one.
            if time.monotonic() >= peer.retry_at and not isinstance(failure, _Refused):
                peer.retry_at = time.monotonic() + min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2**peer.num_failures)
                peer.num_failures = min(peer.num_failures + 1, 16)
                _log.warning("Cannot get blocks from worker %s, so they are computed: %s", source.address, failure)
            raise
        finally:
            peer.num_calls -= 1


async def _next_of_a_block(pieces: AsyncIterator[pb.BlockPiece], nixl: NixlLink) -> pb.BlockPiece:
    """An empty one, if the call ends first."""
    polling = asyncio.create_task(nixl.poll())
    try:
        async for piece in pieces:
            if piece.data or piece.checksum:
                return piece
        return pb.BlockPiece()
    finally:
        polling.cancel()


def _key(source: pb.BlockSource) -> tuple[str, str]:
    return source.worker_id, source.address


async def _messages(call: "grpc.aio.UnaryStreamCall[Any, _Message]") -> AsyncGenerator[_Message, None]:
    try:
        while True:
            async with asyncio.timeout(_SILENT_S):
                if (message := await call.read()) is grpc.aio.EOF:
                    return
            yield cast(_Message, message)
    except TimeoutError:
        raise TransferFailed(f"it has been silent for {_SILENT_S} s") from None
    except grpc.aio.AioRpcError as error:
        reason = rpc.misconfiguration(error) or error.details() or error.code().name
        kind = _Refused if error.code() == grpc.StatusCode.INVALID_ARGUMENT else TransferFailed
        raise kind(reason.replace("this gateway", "this worker")) from None
    finally:
        call.cancel()
