"""What a block outside the cache must match to be used."""

import hashlib
from typing import NamedTuple

import xxhash

from tercet_worker.executor import ipc
from tercet_worker.kv_cache.spec import BlockName

VERSION = 1
"""Of the neutral layout, the checksum and the folder's files."""
CHECKSUM_BYTES = 16
_MAX_BATCH_BYTES, _MAX_BATCHES_AT_ONCE = 256 << 20, 4


class BlockFormat(NamedTuple):
    between_workers: str  # a digest of the weights, and of the blocks' layout
    in_tiers: str  # of those, and of the numerics
    block_size: int
    block_bytes: tuple[int, ...]  # by group
    spans: list[int]
    batch_bytes: int  # of the blocks that are moved at a time: a step's worth, and at least one of any group
    batches_at_once: int  # for one purpose. The engine copies between steps, so they are two steps' worth

    @classmethod
    def of(cls, engine: ipc.EngineReady) -> "BlockFormat":
        assert engine.block_layout is not None
        (sizes, description, is_portable), config = engine.block_layout, engine.config
        spans, numerics = config.cache_plan.spans, engine.numerics_fingerprint
        shape = config.block_size, config.short_rotary_len, spans, description, is_portable or numerics
        shared = _digest(VERSION, engine.weights_fingerprint, shape)
        step_bytes = max(config.max_num_batched_tokens // config.block_size * sizes[0], *sizes)
        batch_bytes = max(min(_MAX_BATCH_BYTES, step_bytes), *sizes)
        at_once = min(_MAX_BATCHES_AT_ONCE, 2 * step_bytes // batch_bytes)
        return cls(shared, _digest(shared, numerics), config.block_size, sizes, spans, batch_bytes, at_once)

    @property
    def window_bytes(self) -> int:
        return self.batches_at_once * self.batch_bytes

    def bytes_of(self, names: list[BlockName]) -> int:
        return sum(self.block_bytes[group] for group, _ in names)

    def batches(self, names: list[BlockName]) -> list[list[BlockName]]:
        batches, room = list[list[BlockName]](), 0
        for name in names:
            if (room := room - self.block_bytes[name[0]]) < 0:
                batches.append([])
                room = self.batch_bytes - self.block_bytes[name[0]]
            batches[-1].append(name)
        return batches


def checksum(digest: str, name: BlockName, data: memoryview) -> bytes:
    """Of a block in the format with that digest. It finds damage and mix-ups, and is no defence against forgery."""
    state = xxhash.xxh3_128(b"%b %d %b" % (digest.encode(), *name))
    state.update(data)
    return state.digest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
