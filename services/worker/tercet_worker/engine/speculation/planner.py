"""Decides which draft tokens are worth a row of a step.

Each draft token is a row of its own, which looks to a model like any sequence's next token. The decisions depend on
tokens alone and never on a clock, so every rank makes the same ones.
"""

import math
from collections import abc

from tercet_worker.engine.scheduler import Scheduler
from tercet_worker.engine.sequence import Chunk, DraftSequence, Sequence
from tercet_worker.engine.speculation.costs import AttentionCost, CostModel
from tercet_worker.engine.speculation.proposer import Proposer

_SAFETY_FACTOR = 1.25


class SpeculationPlanner:
    def __init__(self, proposer: Proposer, max_draft_tokens: int, costs: CostModel, attention: AttentionCost) -> None:
        self._proposer, self._max_draft_tokens = proposer, max_draft_tokens
        self._costs, self._attention = costs, attention

    def is_promising(self, running: list[Sequence]) -> bool:
        """Whether to wait for the tokens that are in flight, so as to propose what follows them."""
        if self._is_busy(rows := len(running)):
            return False
        throughput = self._throughput(rows, sum(self._attention(sequence.length) for sequence in running))
        return any(self._num_draft_tokens(sequence, throughput, rows) for sequence in running if sequence.num_output)

    def schedule_drafts(self, scheduler: Scheduler, scheduled: list[Chunk]) -> dict[Sequence, list[Chunk]]:
        """More rows for a scheduled step, to follow their sequences' own. No earlier step may be in flight."""
        if self._is_busy(len(scheduled)):  # as in most busy steps, so this is all that they pay
            return {}
        decodes = [
            one for one, start, end, _ in scheduled if one.num_prompt <= start == end - 1 == len(one.token_ids) - 1
        ]
        rows, config = sum(chunk.end - chunk.start for chunk in scheduled), scheduler.config
        if self._break_even(self._throughput(rows), len(decodes)) >= 1:
            return {}
        attention = sum((end - start) * self._attention(end) for _, start, end, _ in scheduled)
        throughput = self._throughput(rows, attention)
        budget, wanted = max(0, min(config.max_num_batched_tokens - rows, config.max_num_seqs - len(scheduled))), {}
        for sequence in decodes:
            count = min(budget, self._num_draft_tokens(sequence, throughput, len(decodes)))
            if count and (count := scheduler.allocate_draft_slots(sequence, count)):
                wanted[sequence], budget = count, budget - count
        proposed = zip(wanted, self._proposer.propose(wanted) if wanted else (), strict=True)
        return {sequence: _draft_chunks(sequence, draft) for sequence, draft in proposed if draft}

    def _is_busy(self, num_decodes: int) -> bool:
        return self._break_even(self._throughput(num_decodes), num_decodes) >= 1

    def _throughput(self, rows: int, attention: float = 0.0) -> float:
        """The tokens that a step makes without speculation, in a unit of time."""
        return rows / (self._costs.step_time(rows) + attention)

    def _break_even(self, throughput: float, num_decodes: int, attention: float = 0.0) -> float:
        """The acceptance rate at which a draft token pays: the tokens that the step would make in the same time."""
        proposing = self._proposer.cost * (1 / max(1, num_decodes) + 1 / self._costs.rows_per_step)
        time = self._costs.row_time(num_decodes) + attention + proposing
        return _SAFETY_FACTOR * time * throughput + self._costs.margin

    def _num_draft_tokens(self, sequence: Sequence, throughput: float, num_decodes: int) -> int:
        attention = self._attention(sequence.length) + self._proposer.attention(sequence.length)
        needed = self._break_even(throughput, num_decodes, attention)
        if needed >= 1 or (rate := self._proposer.acceptance_rate(sequence)) < needed:
            return 0
        return min(self._max_draft_tokens, int(math.log(needed) / math.log(rate)))


def _draft_chunks(sequence: Sequence, draft: abc.Sequence[int]) -> list[Chunk]:
    start = len(sequence.token_ids)
    return [
        Chunk(DraftSequence(sequence, draft[: index + 1]), start + index, start + index + 1, samples=True)
        for index in range(len(draft))
    ]
