"""Decides which guesses are worth a row of a step.

Each guess is a row of its own, which looks to a model like any sequence's next token. The decisions depend on tokens
alone and never on a clock, so every rank makes the same ones.
"""

import math

from tercet_worker.engine.scheduler import Scheduler
from tercet_worker.engine.sequence import Chunk, DraftSequence, Sequence
from tercet_worker.engine.speculation.costs import AttentionCost, CostModel
from tercet_worker.engine.speculation.proposer import Proposer

_CAUTION = 1.25


class SpeculationPlanner:
    def __init__(self, proposer: Proposer, most: int, costs: CostModel, attention: AttentionCost) -> None:
        self._guesser, self._most, self._costs, self._attention = proposer, most, costs, attention

    def is_promising(self, running: list[Sequence]) -> bool:
        """Whether to wait for the tokens that are on their way, so as to guess what follows them."""
        if self._is_busy(rows := len(running)):
            return False
        rate = self._rate(rows, sum(self._attention(sequence.length) for sequence in running))
        return any(self._count(sequence, rate, rows) for sequence in running if sequence.num_output)

    def guess(self, scheduler: Scheduler, planned: list[Chunk]) -> list[Chunk]:
        """More rows for a planned step. Every earlier step must be settled."""
        if self._is_busy(len(planned)):  # as in most busy steps, so this is all that they pay
            return []
        streams = [
            one for one, start, end, _ in planned if one.num_prompt <= start == end - 1 == len(one.token_ids) - 1
        ]
        rows, config = sum(chunk.end - chunk.start for chunk in planned), scheduler.config
        if self._least_chance(self._rate(rows), len(streams)) >= 1:
            return []
        rate = self._rate(rows, sum((end - start) * self._attention(end) for _, start, end, _ in planned))
        room, wanted = min(config.max_num_batched_tokens - rows, config.max_num_seqs - len(planned)), {}
        for sequence in streams:
            count = min(room, self._count(sequence, rate, len(streams)))
            if count and (count := scheduler.make_room(sequence, count)):
                wanted[sequence], room = count, room - count
        return [
            Chunk(DraftSequence(sequence, guesses[: number + 1]), place, place + 1, samples=True)
            for sequence, guesses in zip(wanted, self._guesser.guess(wanted) if wanted else (), strict=True)
            for number, place in enumerate(range(len(sequence.token_ids), len(sequence.token_ids) + len(guesses)))
        ]

    def _is_busy(self, streams: int) -> bool:
        return self._least_chance(self._rate(streams), streams) >= 1

    def _rate(self, rows: int, attention: float = 0.0) -> float:
        """The tokens that a step makes without guesses, in a unit of time."""
        return rows / (1 + rows / self._costs.rows_per_step + attention)

    def _least_chance(self, rate: float, streams: int, attention: float = 0.0) -> float:
        """The tokens that the step would make anyway in the time that one guess takes."""
        per_row = 1 / self._costs.rows_per_step
        time = per_row + attention + self._guesser.cost * (1 / max(1, streams) + per_row)
        return _CAUTION * time * rate + self._costs.margin

    def _count(self, sequence: Sequence, rate: float, streams: int) -> int:
        """A grammar cannot be followed past tokens that may have to be taken back, so it gets no guesses."""
        length = sequence.length
        least = self._least_chance(rate, streams, self._attention(length) + self._guesser.attention(length))
        if least >= 1 or sequence.request.guide or (chance := self._guesser.chance(sequence)) < least:
            return 0
        return min(self._most, int(math.log(least) / math.log(chance)))
