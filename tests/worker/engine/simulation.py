"""A scheduler that drives a toy model. Its memory records which prefix wrote each place, so any misuse shows."""

import zlib
from collections import defaultdict
from itertools import pairwise

from tercet.model.block_hashes import group_hash
from tercet_worker.engine.input_batch import InputBatch
from tercet_worker.engine.scheduler import Scheduler, SchedulerConfig
from tercet_worker.engine.sequence import ChunkResult
from tercet_worker.engine.speculation.costs import AttentionCost, CostModel
from tercet_worker.engine.speculation.planner import SpeculationPlanner
from tercet_worker.engine.speculation.proposer import Proposer
from tercet_worker.kernels.base import NO_STATE


def next_token(tokens):
    return zlib.crc32(bytes(list(tokens))) % 3


class Oracle(Proposer):
    """Right but for every fifth position, and hopeful at two steps in three."""

    def acceptance_rate(self, sequence):
        return 0.9 if len(sequence.token_ids) % 3 else 0

    def propose(self, wanted):
        for sequence, count in wanted.items():
            tokens = list(sequence.token_ids)
            for _ in range(count):
                tokens.append((next_token(tokens) + (len(tokens) % 5 == 0)) % 3)
            yield tokens[-count:]


class Memory:
    """It is given a step as the kernels are. A group that writes to a page wipes what another had there."""

    def __init__(self, config):
        self.config, self.pages = config, {}

    def page(self, group, block, writing):
        number = block // self.config.cache_groups[group].blocks_per_page
        assert 0 <= number < self.config.num_pages
        assert self.users.setdefault(number, group) == group, "two groups use a page in one step"
        if writing and self.pages.get(number, (None,))[0] != group:
            self.pages[number] = group, {}
        owner, content = self.pages[number]
        assert owner == group
        return content

    def run(self, chunks, texts):
        """`texts` has all that each chunk's last row depends on, with an item for each token."""
        slots, block_starts, block_ids = InputBatch(chunks, self.config.cache_plan)._group_parts()
        rows = [
            text[: at + 1] for chunk, text in zip(chunks, texts, strict=True) for at in range(chunk.start, chunk.end)
        ]
        self.users = {}
        for index, group in enumerate(self.config.cache_groups):
            starts = block_starts[index * (len(chunks) + 1) :][: len(chunks) + 1]
            tables = [block_ids[start:end] for start, end in pairwise(starts)]
            run = self.run_states if group.holds_states else self.run_attention
            run(index, chunks, texts, tables, rows, slots[index * len(rows) :][: len(rows)])

    def run_attention(self, group, chunks, texts, tables, rows, slots):
        size, span = self.config.block_size, self.config.cache_groups[group].span
        assert len(set(slots)) == len(slots)
        for row, slot in zip(rows, slots, strict=True):
            self.page(group, slot // size, writing=True)[slot] = row
        for chunk, text, table in zip(chunks, texts, tables, strict=True):
            for at in range(max(0, chunk.start - span * size) if span else 0, chunk.end):
                block = table[at // size]
                assert self.page(group, block, writing=False)[block * size + at % size] == text[: at + 1]

    def run_states(self, group, chunks, texts, tables, rows, slots):
        first, done, written = 0, 0, {}
        for index, (chunk, (source, count)) in enumerate(zip(chunks, tables, strict=True)):
            if count:
                assert first == done
                state = () if source == NO_STATE else self.page(group, source, writing=False)[source]
                others = {start for other, (start, _) in enumerate(tables) if other != index}
                for row in range(first, done := first + count):
                    state += rows[row][-1:]
                    assert state == rows[row]
                    if slots[row] != NO_STATE:
                        assert slots[row] not in others | written.keys()
                        written[slots[row]] = state
            first += chunk.end - chunk.start
        assert done == len(rows)
        for slot, state in written.items():
            self.page(group, slot, writing=True)[slot] = state


class Simulation:
    def __init__(self, async_scheduling=False, speculate=False, **config):
        self.planner = SpeculationPlanner(Oracle(), 3, CostModel(1000, 0), AttentionCost()) if speculate else None
        self.async_scheduling, self.in_flight, self.latest = async_scheduling, ([], []), {}
        sizes = {"context_len": 24, "num_pages": 64, "block_size": 4, "max_num_seqs": 8, "max_num_batched_tokens": 64}
        self.config = SchedulerConfig(**sizes | config)
        self.scheduler, self.memory, self.computed = Scheduler(self.config), Memory(self.config), 0
        self.tokens, self.scores, self.finish = defaultdict(list), defaultdict(list), {}
        self.cached_tokens, self.reported = defaultdict(int), set()

    def text(self, sequence, end):
        assert sequence.short_rotary == (max(end, len(sequence.token_ids)) <= self.config.short_rotary_len)
        tokens = [*sequence.token_ids, self.latest.get(sequence)][:end]
        return ((sequence.request.cache_scope, sequence.short_rotary, tokens[0]), *tokens[1:])

    def step(self, may_wait=False):
        """In the engine's order: compute this step, finish the last, then sample."""
        if self.planner and self.planner.is_promising(self.scheduler.running):
            self.finish_in_flight()
        chunks = self.scheduler.schedule()
        drafts = self.planner.schedule_drafts(self.scheduler, chunks) if self.planner and not self.in_flight[0] else {}
        chunks = [row for chunk in chunks for row in (chunk, *drafts.get(chunk.sequence, ()))]
        assert chunks or self.in_flight[0] or self.scheduler.idle or may_wait
        assert len(chunks) <= self.config.max_num_seqs
        assert all(chunk.start < chunk.end for chunk in chunks)
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        assert rows <= self.config.max_num_batched_tokens
        assert self.config.chunked_prefill or all(chunk.end >= len(chunk.sequence.token_ids) for chunk in chunks)
        self.memory.run(chunks, [self.text(chunk.sequence, chunk.end) for chunk in chunks])
        self.computed += rows
        self.finish_in_flight()
        results = []
        for sequence, start, end, samples in chunks:
            scored = tuple(position for position in sequence.unscored if start <= position < end)
            self.latest[sequence] = next_token(sequence.token_ids) if samples else None
            results.append(ChunkResult(self.latest[sequence], None, scored))
        self.in_flight = chunks, results
        if drafts or not self.async_scheduling:
            self.finish_in_flight()
        self.follow_events()
        return chunks

    def follow_events(self):
        """Whoever does knows what is cached."""
        manager = self.scheduler.kv_cache_manager
        added, removed = manager.take_events()
        assert self.reported.isdisjoint(added)
        assert self.reported.issuperset(removed)
        self.reported = self.reported - {*removed} | {*added}
        assert self.reported == {group_hash(one, n) for n, pool in enumerate(manager.pools) for one in pool.by_hash}

    def finish_in_flight(self):
        for output in self.scheduler.update_from_output(*self.in_flight):
            assert output.id not in self.finish
            self.cached_tokens[output.id] += output.cached_tokens
            self.tokens[output.id] += output.token_ids
            self.scores[output.id] += output.prompt_logprobs
            if output.finish_reason:
                self.finish[output.id] = output.finish_reason
        self.in_flight = [], []

    def drain(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        for _ in range(2000):
            self.step()
            if self.scheduler.idle:
                manager = self.scheduler.kv_cache_manager
                assert (manager.usage, manager.pages.num_free) == (0, self.config.num_pages)
                return
        raise AssertionError("the scheduler makes no progress")
