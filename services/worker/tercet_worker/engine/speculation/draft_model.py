"""Draft tokens from a smaller model. It has a cache and a manager of its own.

It reads a sequence only when a draft is wanted, so it costs nothing while speculation has backed off.
"""

from array import array
from collections import abc

from tercet_worker.engine.messages import Request
from tercet_worker.engine.model_runner import ModelRunner
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk, DraftSequence, Sequence
from tercet_worker.engine.speculation.costs import AttentionCost
from tercet_worker.engine.speculation.proposer import ModelDraftState, Proposer
from tercet_worker.kv_cache.block_table import BlockTable
from tercet_worker.kv_cache.manager import KVCacheManager


class _DraftModelState(ModelDraftState):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.num_read = 0  # tokens in the draft model's cache that are the sequence's own
        self.num_computed = 0  # those, and the draft tokens after them that are not known to be wrong

    def score(self, sequence: Sequence) -> int:
        num_right = super().score(sequence)
        self.num_computed = min(self.num_computed, self.start + num_right)
        return num_right


class DraftModelProposer(Proposer):
    def __init__(self, runner: ModelRunner, config: SchedulerConfig, cost: float, attention: AttentionCost) -> None:
        self._runner, self._config, self.cost, self.attention = runner, config, cost, attention
        self._cache = KVCacheManager(config.cache_plan, config.num_pages, prefix_caching=config.prefix_caching)
        self._tables: dict[Sequence, BlockTable] = {}

    def acceptance_rate(self, sequence: Sequence) -> float:
        if sequence.request.embeds or sequence.request.media:
            return 0.0
        state: _DraftModelState = sequence.draft_state or _DraftModelState(sequence.request)
        sequence.draft_state = state
        return state.updated_rate(sequence)

    def propose(self, wanted: dict[Sequence, int]) -> list[abc.Sequence[int]]:
        self._settle(wanted)
        chunks, limits = self._catch_up(wanted)
        drafts = dict.fromkeys(wanted, array("q"))
        while chunks:
            chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
            results, unfinished = self._runner.execute(chunks), []
            for (draft, _, end, _), result in zip(chunks, results, strict=True):
                assert isinstance(draft, DraftSequence)
                draft.parent.draft_state.num_computed = end
                if result.token_id is not None:
                    draft.token_ids.append(result.token_id)
                    drafts[draft.parent] = draft.token_ids[len(draft.parent.token_ids) :]
                    if end < limits[draft.parent]:
                        unfinished.append(Chunk(draft, end, end + 1, samples=True))
            chunks = unfinished
        for sequence, token_ids in drafts.items():
            sequence.draft_state.start, sequence.draft_state.token_ids = len(sequence.token_ids), token_ids
        return list(drafts.values())

    def _settle(self, wanted: abc.Container[Sequence]) -> None:
        """Take back the draft tokens that were wrong, and free what the scheduler has."""
        for sequence, table in list(self._tables.items()):
            state, length = sequence.draft_state, len(sequence.token_ids)
            # Its last token must be read for the logits, and a state cannot go back before the draft.
            has_read_all = sequence in wanted and state.num_read == length
            if not sequence.running or table.hasher is not sequence.block_table.hasher or has_read_all:
                self._free(sequence)
            elif sequence in wanted:
                state.num_computed = state.num_read = min(state.num_computed, length - 1)
                self._cache.settle(table, state.num_read)

    def _free(self, sequence: Sequence) -> None:
        self._cache.free(self._tables.pop(sequence), sequence.draft_state.num_read)

    def _catch_up(self, wanted: dict[Sequence, int]) -> tuple[list[Chunk], dict[Sequence, int]]:
        """A step's worth of what it has not read yet, and how far each may then be computed. A sequence that is left
        behind, or finds no room, gets no draft this time."""
        chunks, limits, cache, budget = [], {}, self._cache, self._config.max_num_batched_tokens
        for sequence, count in wanted.items():
            if budget and not self._allocate(sequence):
                for other in [other for other in self._tables if other not in wanted]:
                    self._free(other)
            if not (budget and self._allocate(sequence)):
                continue
            state, table, length = sequence.draft_state, self._tables[sequence], len(sequence.token_ids)
            start = state.num_read
            state.num_read = end = cache.extend(table, min(length, start + budget))
            cache.schedule(table, start, end)
            if end == length:
                limits[sequence] = cache.allocate_draft_slots(table, length, length + count - 1, grow=True)
            draft = DraftSequence(sequence, (), state.request)
            draft.block_table = table
            chunks.append(Chunk(draft, start, end, samples=end == length))
            budget -= end - start
        return chunks, limits

    def _allocate(self, sequence: Sequence) -> bool:
        state, length = sequence.draft_state, len(sequence.token_ids)
        if table := self._tables.get(sequence):
            return self._cache.allocate_slots(table, state.num_read, length)
        table = BlockTable(sequence.token_ids, sequence.block_table.hasher, sequence.num_prompt)
        prefix = self._cache.find_cached_prefix(table, length - 1)
        if self._cache.admit(table, length, prefix):
            self._tables[sequence] = table
            state.num_read = state.num_computed = prefix.num_tokens
        return table.held
