from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tercet.model.block_hashes import block_hash, scope_hash
from tercet_worker.kv_cache.block_pool import BlockPool

SIZE = 8


def chain(text):
    return [text[: end + 1].encode() for end in range(len(text))]


class Pool(RuleBasedStateMachine):
    """Each letter of a text fills a block. `content` is what the cache's memory would hold."""

    def __init__(self):
        super().__init__()
        self.pool, self.tables, self.content = BlockPool(SIZE), [], {}
        self.reported = set()

    @rule()
    def take_events(self):
        """Whoever follows the events knows what is cached."""
        added, removed = self.pool.take_events()
        assert self.reported.isdisjoint(added)
        assert self.reported.issuperset(removed)
        self.reported = self.reported - {*removed} | {*added}
        assert self.reported == {digest for digest in self.content.values() if self.pool.find([digest])}

    def held(self):
        return Counter(block for table in self.tables for block in table)

    @rule(text=st.text("ab", min_size=1, max_size=5), publish=st.booleans(), reuse=st.booleans())
    def acquire(self, text, publish, reuse):
        hashes, held = chain(text), self.held()
        cached = self.pool.find(hashes) if reuse else []
        assert [self.content[block] for block in cached] == hashes[: len(cached)]
        blocks = self.pool.acquire(len(text) - len(cached), cached)
        assert (blocks is None) == (len(held.keys() | cached) + len(text) - len(cached) > SIZE)
        if blocks is not None:
            assert len(set(blocks)) == len(text)
            for block, digest in list(zip(blocks, hashes, strict=True))[len(cached) :]:
                assert block not in held
                self.content[block] = digest if publish else None
                if publish:
                    self.pool.publish(block, digest)
            self.tables.append(blocks)
            assert not publish or len(self.pool.find(hashes)) == len(text)

    @precondition(lambda self: self.tables)
    @rule(data=st.data())
    def release(self, data):
        self.pool.release(self.tables.pop(data.draw(st.integers(0, len(self.tables) - 1))))

    @rule()
    def reset_prefix_cache(self):
        self.pool.reset_prefix_cache()
        assert self.pool.find(chain("a")) == self.pool.find(chain("b")) == []

    @invariant()
    def every_block_is_held_or_free(self):
        assert self.pool.num_free == SIZE - len(self.held())


TestPool = Pool.TestCase


def test_eviction_takes_the_end_of_the_oldest_prefix():
    pool = BlockPool(4)
    for text in ("aa", "bb"):
        blocks = pool.acquire(2)
        for block, digest in zip(blocks, chain(text), strict=True):
            pool.publish(block, digest)
        pool.release(blocks)
    pool.acquire(1)
    assert (len(pool.find(chain("aa"))), len(pool.find(chain("bb")))) == (1, 2)


def test_a_salt_cannot_pose_as_a_prefix():
    assert scope_hash(scope_hash(b"") + b"tokens") != block_hash(scope_hash(b""), b"tokens")
