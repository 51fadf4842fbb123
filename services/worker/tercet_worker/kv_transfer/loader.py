"""Finds out how much of a new request's prompt can be loaded, and brings those blocks when the engine asks for them."""

import asyncio
import contextlib
import logging
import time
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from tercet.model.block_hashes import block_hash, scope_hash
from tercet.runtime.lifecycle import first_of
from tercet.v1 import worker_pb2 as pb
from tercet_worker.engine.messages import LoadRequest, Request
from tercet_worker.executor import ipc
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.kv_transfer.costs import FetchCosts
from tercet_worker.kv_transfer.host_memory import Slot, TransferFailed
from tercet_worker.kv_transfer.peer_client import PeerClient
from tercet_worker.kv_transfer.tiers import Tiers
from tercet_worker.kv_transfer.window import Window, side_by_side

_log = logging.getLogger(__name__)
_SAME_REQUEST_S = 0.2


class _Remote(NamedTuple):
    client: PeerClient
    sequence: pb.Sequence  # whose `source` has blocks, or is to compute them
    hashes: dict[bytes, bytes]  # that worker's, by this one's. Empty if they are the same


class _Plan(NamedTuple):
    """For one request."""

    num_own: int = 0  # leading blocks that the cache and the tiers had
    remote: _Remote | None = None


class _Progress:
    """Of a prefill worker."""

    def __init__(self) -> None:
        self.latest, self.changed = pb.PrefillProgress(), asyncio.Event()

    async def reaches(self, num_tokens: int) -> None:
        while self.latest.computed_tokens < num_tokens:
            self.changed.clear()
            await self.changed.wait()


class BlockLoader:
    def __init__(self, engine: EngineClient, ready: ipc.EngineReady, tiers: Tiers, peers: PeerClient | None) -> None:
        self.loaded, self.costs = Counter[str](), FetchCosts()  # the first counts blocks by their source
        self._engine, self._ready, self._tiers, self._peers, self._format = engine, ready, tiers, peers, tiers.format
        self._plans: dict[int, _Plan] = {}  # by request
        self._loads: dict[int, asyncio.Task[None]] = {}
        self._from_tiers, self._from_peers = Window(tiers.format.window_bytes), Window(tiers.format.window_bytes)
        self._last_hashed: tuple[object, list[bytes]] = None, []
        self._last_lookup = list[bytes](), 0, 0.0

    async def prepare(self, request: Request, sequence: pb.Sequence) -> Request:
        """With its `loadable_tokens`. `forget` must follow."""
        source, size = sequence.source, self._format.block_size
        peers = self._peers if source.address and self._peers and not self._peers.is_paused(source) else None
        if not (peers or self._tiers.exist) or request.sampling.prompt_logprobs is not None:
            return request
        hashes, renamed, numerics = self._hashes(request, sequence.adapter), {}, source.numerics_fingerprint
        if peers and numerics != self._ready.numerics_fingerprint:
            # These blocks and all that follow them have the pair's bits, so they get names of their own.
            request = replace(request, cache_scope=block_hash(scope_hash(request.cache_scope), numerics.encode()))
            theirs, hashes = hashes, self._hashes(request, sequence.adapter)
            renamed = dict(zip(hashes, theirs, strict=True))
        looked_up, num_own, until = self._last_lookup
        if looked_up != hashes or time.monotonic() > until:
            num_own = await self._tiers.look_up(hashes)
            self._last_lookup = hashes, num_own, time.monotonic() + _SAME_REQUEST_S
        count = len(hashes) if source.prefills else min(len(hashes), source.cached_tokens // size)
        remote = _Remote(peers, sequence, renamed) if peers and self._is_worth_it(source, count - num_own) else None
        self._plans[request.id] = _Plan(num_own, remote)
        return replace(request, loadable_tokens=size * (count if remote else num_own))

    def forget(self, request_id: int) -> None:
        self._plans.pop(request_id, None)

    def update(self, begun: Iterable[LoadRequest], dropped: Iterable[int]) -> None:
        for load in begun:
            task = self._loads[load.id] = asyncio.create_task(self._run(load))
            task.add_done_callback(lambda _, load_id=load.id: self._loads.pop(load_id))  # type: ignore[misc]
        for load_id in dropped:
            if running := self._loads.get(load_id):
                running.cancel()

    def _hashes(self, request: Request, adapter: str) -> list[bytes]:
        """Of all the blocks that could be reused. A request's choices come in a row, and share them."""
        token_ids, size = array("q", request.prompt_token_ids), self._format.block_size
        token_ids.extend(request.output_token_ids)
        embeds, media = request.embeds.digest if request.embeds else b"", request.media
        key = (
            token_ids,
            request.cache_scope,
            adapter,
            embeds,
            media and (media.first_rows, [one.digest for one in media.items]),
        )
        if key != self._last_hashed[0]:
            is_short = len(token_ids) <= self._ready.config.short_rotary_len
            hasher = request.hasher(adapter, short_rotary=is_short)
            try:
                self._last_hashed = key, hasher.hashes(token_ids, (len(token_ids) - 1) // size, size)
            except LookupError:  # a token is no row of an item, and the engine will say so
                return []
        return self._last_hashed[1]

    def _is_worth_it(self, source: pb.BlockSource, count: int) -> bool:
        if (num_tokens := count * self._format.block_size) < max(1, source.min_tokens):
            return False
        sizes = zip(self._format.spans, self._format.block_bytes, strict=True)
        num_bytes = sum(min(span or count, count) * size for span, size in sizes)
        return source.prefills or self.costs.favours_fetching(num_bytes, num_tokens)

    async def _run(self, load: LoadRequest) -> None:
        (num_own, remote), cached_tokens = self._plans.get(load.request_id, _Plan()), None
        own = [name for index, name in load.blocks if index < num_own or not remote]
        try:
            rest = load.blocks[await self._load_own(load.id, own) :]
            if remote and rest and remote.sequence.source.prefills:
                cached_tokens = min(num_own, rest[0][0]) * self._format.block_size
                cached_tokens = max(cached_tokens, await self._load_prefilled(load.id, remote, rest))
            elif remote and rest:
                await self._load_from_peer(load.id, remote, rest, None)
        except TransferFailed:
            self._tiers.errors["memory"] += 1
        except Exception:
            _log.exception("A load failed unexpectedly")
        if load.request_id in self._plans:  # if it is preempted later, its stream must not wait in another's queue
            self._plans[load.request_id] = _Plan()
        self._engine.send(ipc.EngineInput(ended_loads=[(load.id, cached_tokens)]))

    async def _load_own(self, load_id: int, names: list[BlockName]) -> int:
        """Returns how many of them it has loaded, up to the first that it could not."""
        batches, count = self._format.batches(names), len(names)
        starts = accumulate(map(len, batches), initial=0)
        pending = zip(starts, batches, strict=False)

        async def work() -> None:
            nonlocal count
            for start, batch in pending:
                async with self._from_tiers.part(self._format.bytes_of(batch)):
                    if start >= count:
                        return
                    with self._tiers.memory.holding() as held:
                        if len(found := await self._tiers.gather(batch, held)) < len(batch):
                            count = min(count, start + len(found))
                        await self._import(load_id, batch, found)

        await side_by_side(self._format.batches_at_once, work)
        self._tiers.distrust(names[count:])
        return count

    async def _load_prefilled(self, load_id: int, remote: _Remote, blocks: list[tuple[int, BlockName]]) -> int:
        """Returns the tokens that the prefill worker had cached."""
        progress = _Progress()

        async def follow() -> None:
            with contextlib.suppress(TransferFailed):
                async with contextlib.aclosing(remote.client.prefill(remote.sequence)) as messages:
                    async for progress.latest in messages:
                        progress.changed.set()
            self._tiers.errors["prefill"] += 1

        await first_of(follow(), self._load_from_peer(load_id, remote, blocks, progress))
        return progress.latest.cached_tokens

    async def _load_from_peer(
        self, load_id: int, remote: _Remote, blocks: list[tuple[int, BlockName]], progress: _Progress | None
    ) -> None:
        peers, source, kind = remote.client, remote.sequence.source, "prefill" if progress else "peer"
        ends = {name: (index + 1) * self._format.block_size for index, name in blocks}
        pending, memory, has_failed = iter(self._format.batches(list(ends))), self._tiers.memory, False

        async def work() -> None:
            nonlocal has_failed
            for batch in pending:
                if progress:
                    await progress.reaches(ends[batch[-1]])
                theirs = [(group, remote.hashes[one] if remote.hashes else one) for group, one in batch]
                async with self._from_peers.part(self._format.bytes_of(batch)):
                    if has_failed or peers.is_paused(source):
                        return
                    with memory.holding() as held:
                        slots, started = [memory.take(group, held) for group, _ in batch], time.monotonic()
                        try:
                            del slots[await peers.fetch(source, theirs, slots) :]
                        except TransferFailed:
                            self._tiers.errors[kind] += 1
                            slots = []
                        self.costs.observe_fetch(sum(len(slot.data) for slot in slots), time.monotonic() - started)
                        has_failed |= len(slots) < len(batch)
                        await self._import(load_id, batch, [(slot, kind) for slot in slots])
                if has_failed:
                    return

        await side_by_side(self._format.batches_at_once, work)

    async def _import(self, load_id: int, names: list[BlockName], found: list[tuple[Slot, str]]) -> None:
        if found:
            blocks = [(name, slot.offset) for name, (slot, _) in zip(names, found, strict=False)]
            copied = await self._tiers.memory.lend([one for one, _ in found], self._engine.copy_blocks(blocks, load_id))
            self.loaded.update(source for (_, source), is_copied in zip(found, copied, strict=True) if is_copied)
