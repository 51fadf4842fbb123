"""Recurrent states that are kept apart from a sequence's own slot: snapshots, and the state after each draft token.

A snapshot is taken at each of a sequence's reuse points, and at the last block edge of every chunk. One of the second
kind is discarded once there is a later one, so what remains of a finished sequence is its end.
"""

from collections.abc import Callable

from tercet_worker.kv_cache.block_pool import BlockPool, PagePool
from tercet_worker.kv_cache.block_table import REWRITTEN_TOKENS, BlockTable


class StateKeeper:
    def __init__(
        self, pool: BlockPool, pages: PagePool, block_size: int, offer: Callable[[bytes], None], *, prefix_caching: bool
    ) -> None:
        """`offer` is given the hashes of the snapshots that are there to stay."""
        self._offer = offer
        self.pool, self._pages, self._block_size, self._prefix_caching = pool, pages, block_size, prefix_caching
        self.planned: set[bytes] = set()  # the hashes of the snapshots at reuse points that the next step takes

    def keep(self, table: BlockTable, position: int) -> bool:
        """Find a slot for the state after that many tokens, if there is room."""
        if self.pool.pages_needed(1) > self._pages.num_free:
            return False
        table.states[position] = self.pool.take()
        return True

    def plan_snapshots(self, table: BlockTable, start: int, end: int) -> None:
        for point in table.reuse_points:
            if start < point <= end and self.keep(table, point):
                self.planned.add(table.hash_at(point, self._block_size))
        if (edge := end - end % self._block_size) > start and edge not in table.states:
            self.keep(table, edge)

    def settle(self, table: BlockTable, num_computed: int) -> None:
        """Publish the snapshots that are computed, and release all but the state to go on from."""
        for position in sorted(table.states):
            if position in table.reuse_points:
                self.planned.discard(table.hash_at(position, self._block_size))
            if self._prefix_caching and position <= num_computed and position % self._block_size == 0:
                self._publish(table, position)
            if position != num_computed:
                self.pool.release([table.states.pop(position)])
        while len(table.snapshots) > 1 and table.snapshots[1][0] + REWRITTEN_TOKENS <= num_computed:
            self.pool.discard(table.snapshots.pop(0)[1])

    def offer_last(self, table: BlockTable) -> None:
        """For a table that is about to be freed."""
        for _, digest in table.snapshots:
            if digest:
                self._offer(digest)

    def _publish(self, table: BlockTable, position: int) -> None:
        if self.pool.publish(table.states[position], digest := table.hash_at(position, self._block_size)):
            table.snapshots.append((position, b"" if position in table.reuse_points else digest))
        if position in table.reuse_points:
            self._offer(digest)
