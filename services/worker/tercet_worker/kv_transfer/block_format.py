"""What a block outside the cache must match to be used."""

import hashlib
from typing import NamedTuple

import xxhash

from tercet_worker.executor import ipc
from tercet_worker.kv_cache.spec import BlockName

VERSION = 1
"""Of the neutral layout, the checksum and the folder's files."""
CHECKSUM_BYTES = 16
_MAX_BATCH_BYTES = 256 << 20


class BlockFormat(NamedTuple):
    between_workers: str  # a digest of the weights, and of the blocks' layout
    in_tiers: str  # of those, and of the numerics
    block_size: int
    block_bytes: tuple[int, ...]  # by group
    spans: list[int]
    batch_bytes: int  # of the blocks that are moved at a time: a step's worth, and at least one of any group

    @classmethod
    def of(cls, engine: ipc.EngineReady) -> "BlockFormat":
        assert engine.block_layout is not None
        (sizes, description, is_portable), config = engine.block_layout, engine.config
        spans, numerics = config.cache_plan.spans, engine.numerics_fingerprint
        shape = config.block_size, config.short_rotary_len, spans, description, is_portable or numerics
        shared = _digest(VERSION, engine.weights_fingerprint, shape)
        step_bytes = min(_MAX_BATCH_BYTES, config.max_num_batched_tokens // config.block_size * sizes[0])
        return cls(shared, _digest(shared, numerics), config.block_size, sizes, spans, max(step_bytes, *sizes))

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
