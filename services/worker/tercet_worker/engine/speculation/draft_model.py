"""Draft tokens from a smaller model. It has a cache of its own, under the target model's block ids.

It samples with the sequence's own settings and random numbers, so it often picks the same token even when sampling. It
reads a sequence only when a draft is wanted, so it costs nothing while speculation has backed off.
"""

from collections import abc
from dataclasses import replace

from tercet_worker.engine.messages import Request
from tercet_worker.engine.model_runner import ModelRunner
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk, DraftSequence, Sequence
from tercet_worker.engine.speculation.costs import AttentionCost
from tercet_worker.engine.speculation.proposer import DraftState, Proposer

_PRIOR_HITS, _FIRST_RETRY_TOKENS = 6, 16


class _DraftModelState(DraftState):
    def __init__(self, request: Request) -> None:
        super().__init__(_PRIOR_HITS)
        self.request = replace(
            request, adapter=None, sampling=replace(request.sampling, logprobs=None, prompt_logprobs=None)
        )
        self.retry_after = _FIRST_RETRY_TOKENS


class DraftModelProposer(Proposer):
    def __init__(self, runner: ModelRunner, config: SchedulerConfig, cost: float, attention: AttentionCost) -> None:
        self._runner, self._config, self.cost, self.attention = runner, config, cost, attention
        self._block_hashes: dict[int, bytes] = {}  # by block id, of the full blocks that this model has computed too

    def acceptance_rate(self, sequence: Sequence) -> float:
        if sequence.request.embeds or sequence.request.images:
            return 0.0
        state: _DraftModelState = sequence.draft_state or _DraftModelState(sequence.request)
        sequence.draft_state, length = state, len(sequence.token_ids)
        if state.token_ids and length > state.start:
            sequence.num_draft_computed = min(sequence.num_draft_computed, state.start + state.score(sequence))
        elif state.start and length > state.start + state.retry_after:  # only a draft shows whether it pays again
            state.hits, state.misses, state.start = _PRIOR_HITS, 0, length
            state.retry_after *= 2
        return state.acceptance_rate

    def propose(self, wanted: dict[Sequence, int]) -> list[abc.Sequence[int]]:
        drafts = {sequence: DraftSequence(sequence, (), sequence.draft_state.request) for sequence in wanted}
        chunks = self._catch_up(drafts.values())
        while chunks:
            chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
            results, unfinished = self._runner.execute(chunks), []
            for (draft, start, end, _), result in zip(chunks, results, strict=True):
                assert isinstance(draft, DraftSequence)
                self._mark_computed(parent := draft.parent, start, end)
                if result.token_id is not None:
                    draft.token_ids.append(result.token_id)
                    if len(draft.token_ids) - len(parent.token_ids) < wanted[parent]:
                        unfinished.append(Chunk(draft, end, end + 1, samples=True))
            chunks = unfinished
        for sequence, draft in drafts.items():
            sequence.draft_state.start = start = len(sequence.token_ids)
            sequence.draft_state.token_ids = draft.token_ids[start:]
        return [sequence.draft_state.token_ids for sequence in wanted]

    def _catch_up(self, drafts: abc.Iterable[DraftSequence]) -> list[Chunk]:
        """A step's worth of what it has not read yet. A sequence that is left behind gets no draft this time."""
        chunks, budget, size = [], self._config.max_num_batched_tokens, self._config.block_size
        for draft in drafts:
            table, length = draft.block_table, len(draft.token_ids)
            start = min(draft.parent.num_draft_computed, length - 1)
            while (index := start // size) < (length - 1) // size:
                if self._block_hashes.get(table.block_ids[index]) != table.block_hash(index, size):
                    break
                start = (index + 1) * size
            if (end := min(length, start + budget)) > start:
                chunks.append(Chunk(draft, start, end, samples=end == length))
                budget -= end - start
        return chunks

    def _mark_computed(self, parent: Sequence, start: int, end: int) -> None:
        parent.num_draft_computed, table, size = end, parent.block_table, self._config.block_size
        for index in range(start // size, -(-end // size)):
            self._block_hashes.pop(table.block_ids[index], None)
        num_full = min(end, len(parent.token_ids)) // size if self._config.prefix_caching else 0
        for index in range(max(0, start // size - 1), num_full):  # the one before may have been filled by draft tokens
            self._block_hashes[table.block_ids[index]] = table.block_hash(index, size)
