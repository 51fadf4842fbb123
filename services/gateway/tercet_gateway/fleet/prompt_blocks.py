"""A prompt's cache blocks, named as a worker would name them."""

from array import array
from collections.abc import Mapping, Sequence

from tercet.model import block_hashes
from tercet.v1.worker_pb2 import WorkerInfo


class PromptBlocks:
    """Nothing is hashed until a router asks, which it does not while there is only one worker."""

    def __init__(self, token_ids: Sequence[int], scope: bytes, adapter: str, tile_digests: Mapping[int, bytes]) -> None:
        self._token_ids, self._start = token_ids, (scope, adapter, b"", tile_digests)
        self._by_layout: dict[tuple[int, bool], list[int]] = {}

    def __call__(self, worker: WorkerInfo) -> Sequence[int]:
        if not worker.prefix_caching:
            return ()
        size, short = key = worker.block_size, len(self._token_ids) <= worker.short_rotary_len
        if key not in self._by_layout:
            chain = block_hashes.BlockHasher(*self._start, worker.rows_per_tile, short_rotary=short)
            tokens = array("q", self._token_ids[:])
            count = (len(tokens) - 1) // size  # the last token is always computed
            self._by_layout[key] = [
                block_hashes.short_hash(chain.hash_of_block(tokens, index, size)) for index in range(count)
            ]
        return self._by_layout[key]
