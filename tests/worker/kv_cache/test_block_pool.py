from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tercet.model.block_hashes import block_hash, scope_hash
from tercet_worker.kv_cache.block_pool import BlockPool, PagePool, SplitBlockPool

NUM_PAGES = 6


def chain(text):
    return [text[: end + 1].encode() for end in range(len(text))]


def cache(pool, text, **release):
    blocks = [pool.take() for _ in text]
    for block, digest in zip(blocks, chain(text), strict=True):
        pool.publish(block, digest)
    pool.release(blocks, **release)


class Pools(RuleBasedStateMachine):
    """Each letter of a text fills a block. `content` is what the memory would hold, in sixths of a page."""

    def __init__(self):
        super().__init__()
        self.pages, self.tables, self.content = PagePool(NUM_PAGES), [], {}
        self.pools = [BlockPool(self.pages), SplitBlockPool(self.pages, 2), SplitBlockPool(self.pages, 3)]

    def places(self, pool, block):
        return range(block * 6 // pool.blocks_per_page, (block + 1) * 6 // pool.blocks_per_page)

    def held(self, pool):
        return Counter(block for owner, blocks in self.tables if owner is pool for block in blocks)

    def pages_of(self, pool, blocks):
        return {block // pool.blocks_per_page for block in blocks}

    @rule(
        group=st.integers(0, 2), text=st.text("ab", min_size=1, max_size=5), publish=st.booleans(), reuse=st.booleans()
    )
    def acquire(self, group, text, publish, reuse):
        pool, hashes = self.pools[group], chain(text)
        cached = [pool.by_hash[digest] for digest in hashes if reuse and digest in pool.by_hash]
        new = [digest for digest in hashes if not (reuse and digest in pool.by_hash)]
        kept = self.held(pool).keys() | cached
        fewest = max(len(self.pages_of(pool, kept)), -(-(len(kept) + len(new)) // pool.blocks_per_page))
        assert pool.pages_needed(len(new), cached) == fewest - len(self.pages_of(pool, self.held(pool)))
        if pool.pages_needed(len(new), cached) > self.pages.num_free:
            return
        pool.hold(cached)
        pool.reserve(len(new))
        blocks = [pool.take() for _ in new]
        assert len(kept | {*blocks}) == len(kept) + len(new)
        for block, digest in zip(blocks, new, strict=True):
            self.content |= dict.fromkeys(self.places(pool, block), (pool, digest))
            if publish:
                pool.publish(block, digest)
        self.tables.append((pool, cached + blocks))

    @precondition(lambda self: self.tables)
    @rule(index=st.integers(0, 9), evict_first=st.booleans())
    def release(self, index, evict_first):
        pool, blocks = self.tables.pop(index % len(self.tables))
        pool.release(blocks, evict_first=evict_first)

    @rule(group=st.integers(0, 2))
    def reset_prefix_cache(self, group):
        self.pools[group].reset_prefix_cache()
        assert not self.pools[group].by_hash

    @invariant()
    def a_hash_names_what_its_block_holds(self):
        for pool in self.pools:
            for digest, block in pool.by_hash.items():
                assert {self.content[place] for place in self.places(pool, block)} == {(pool, digest)}

    @invariant()
    def every_page_is_free_or_in_one_groups_use(self):
        in_use = [page for pool in self.pools for page in self.pages_of(pool, self.held(pool))]
        assert len({*in_use}) == len(in_use) == NUM_PAGES - self.pages.num_free


TestPools = Pools.TestCase
TestPools.settings = settings(max_examples=60)


def test_eviction_takes_what_is_marked_and_then_the_end_of_the_oldest_prefix():
    pool = BlockPool(PagePool(5))
    cache(pool, "aa")
    cache(pool, "bb")
    cache(pool, "c", evict_first=True)
    pool.take(), pool.take()
    assert pool.by_hash.keys() == {b"a", b"b", b"bb"}


def test_a_prefix_that_is_computed_again_counts_as_recent():
    pool = BlockPool(PagePool(4))
    for text in ("a", "b", "aa"):
        cache(pool, text)
    pool.take(), pool.take()
    assert pool.by_hash.keys() == {b"a", b"aa"}


def test_long_lived_blocks_among_short_lived_ones_leave_half_the_pages_to_other_groups():
    pool = SplitBlockPool(pages := PagePool(40), 20)
    for number in range(60):
        pool.take()
        cache(pool, chr(48 + number) * 19)
    assert pages.num_free >= 18


def test_a_salt_cannot_pose_as_a_prefix():
    assert scope_hash(scope_hash(b"") + b"tokens") != block_hash(scope_hash(b""), b"tokens")
