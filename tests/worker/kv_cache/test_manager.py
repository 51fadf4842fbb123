"""The manager under random operations, against a plain model of what each slot holds."""

from array import array
from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tercet.model.block_hashes import BlockHasher
from tercet_worker.kv_cache.manager import BlockTable, KVCacheManager

NUM_BLOCKS = 8
tokens = st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=12)
has_sequences = precondition(lambda self: self.computed)


class Manager(RuleBasedStateMachine):
    """A slot of `memory` holds the scope and all the tokens that its key depends on."""

    @initialize(block_size=st.integers(1, 4), prefix_caching=st.sampled_from([True, True, False]))
    def start(self, block_size, prefix_caching):
        self.manager = KVCacheManager(NUM_BLOCKS, block_size, prefix_caching=prefix_caching)
        self.size, self.prefix_caching = block_size, prefix_caching
        self.computed, self.scopes, self.memory, self.reported = {}, {}, {}, set()

    def slots(self, table, start, end):
        return {
            (table.block_ids[at // self.size], at % self.size): (self.scopes[table], *table.token_ids[: at + 1])
            for at in range(start, end)
        }

    def held(self, tables):
        return Counter(block for table in tables for block in table.block_ids)

    def blocks_for(self, num_tokens):
        return -(-num_tokens // self.size)

    def pick(self, data):
        return data.draw(st.sampled_from(list(self.computed)))

    @rule(prompt=tokens, scope=st.sampled_from([b"", b"", b"salt"]), data=st.data())
    def admit(self, prompt, scope, data):
        table = BlockTable(array("q", prompt), BlockHasher(scope))
        prefix = self.manager.find_cached_prefix(table, reusable := data.draw(st.integers(0, len(prompt))))
        assert prefix.num_tokens <= reusable * self.prefix_caching

        def fits_beside(tables):
            num_new = self.blocks_for(len(prompt) - prefix.num_tokens)
            return len(self.held(tables).keys() | prefix.block_ids) + num_new <= NUM_BLOCKS

        tables, num_kept = list(self.computed), data.draw(st.integers(0, len(self.computed)))
        if fits_beside(tables[:num_kept]):
            assert self.manager.might_allocate_after_freeing(len(prompt), prefix, tables[num_kept:])
        assert self.manager.can_allocate(len(prompt), prefix) == fits_beside(tables)
        assert self.manager.allocate_slots(table, len(prompt), prefix) == fits_beside(tables)
        if fits_beside(tables):
            self.computed[table], self.scopes[table] = prefix.num_tokens, scope
        else:
            assert not table.block_ids

    @has_sequences
    @rule(data=st.data(), more=tokens)
    def extend(self, data, more):
        table = self.pick(data)
        before, length = table.block_ids[:], len(table.token_ids) + len(more)
        fits = len(self.held(self.computed)) + self.blocks_for(length) - len(before) <= NUM_BLOCKS
        assert self.manager.allocate_slots(table, length) == fits
        assert (table.block_ids[: len(before)] if fits else table.block_ids) == before
        if fits:
            table.token_ids.extend(more)

    @has_sequences
    @rule(data=st.data())
    def compute(self, data):
        table = self.pick(data)
        start, boundary, num_published = self.computed[table], self.manager.next_boundary(table), table.num_published
        self.computed[table] = end = data.draw(st.integers(start, len(table.token_ids)))
        self.manager.publish(table, end)
        self.memory |= self.slots(table, start, end)
        assert (table.num_published > num_published) == (end > boundary)
        if self.prefix_caching:  # the blocks that it has just filled can be found, whoever published them first
            for index in range(start // self.size, end // self.size):
                assert self.manager.block_pool.find([table.block_hash(index, self.size)])

    @has_sequences
    @rule(data=st.data())
    def free(self, data):
        self.manager.free(table := self.pick(data))
        assert (self.manager.num_slots(table), table.num_published) == (0, 0)
        del self.computed[table]

    @rule()
    def reset_prefix_cache(self):
        self.manager.reset_prefix_cache()
        self.take_events()
        assert not self.reported

    @rule()
    def take_events(self):
        """Whoever follows the events knows what is cached."""
        added, removed = self.manager.take_events()
        assert self.reported.isdisjoint(added)
        assert self.reported.issuperset(removed)
        self.reported = self.reported - {*removed} | {*added}
        assert self.reported == self.manager.block_pool._by_hash.keys()

    @invariant()
    def every_sequence_reads_its_own_keys(self):
        for table, computed in self.computed.items():
            assert self.manager.num_slots(table) == self.blocks_for(len(table.token_ids)) * self.size
            assert self.slots(table, 0, computed).items() <= self.memory.items()

    @invariant()
    def every_block_is_accounted_for_once(self):
        pool, held = self.manager.block_pool, self.held(self.computed)
        assert sorted([*held, *pool._empty, *pool._evictable]) == list(range(NUM_BLOCKS))
        assert pool._ref_counts == [held[block] for block in range(NUM_BLOCKS)]
        assert {block: digest for digest, block in pool._by_hash.items()} == pool._hash_of
        assert pool._hash_of.keys() - held.keys() == pool._evictable.keys()
        assert self.manager.usage == len(held) / NUM_BLOCKS


TestManager = Manager.TestCase


def test_a_freed_prefix_is_found_in_whole_blocks_and_only_in_its_scope():
    manager = KVCacheManager(NUM_BLOCKS, 4, prefix_caching=True)
    first, same, salted = (BlockTable(array("q", range(11)), BlockHasher(scope)) for scope in (b"", b"", b"salt"))
    assert manager.allocate_slots(first, 11)
    manager.publish(first, 11)
    manager.free(first)
    assert [manager.find_cached_prefix(same, limit).num_tokens for limit in (3, 7, 8, 11)] == [0, 4, 8, 8]
    assert manager.find_cached_prefix(salted, 11).num_tokens == 0
