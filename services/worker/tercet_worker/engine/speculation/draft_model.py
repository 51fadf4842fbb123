"""Guesses from a smaller model. It has a cache of its own, under the same block numbers.

It draws with the sequence's own settings and random numbers, so it often picks the same token even when sampling. It
reads a sequence only when a guess is wanted, so it costs nothing while speculation has backed off.
"""

from collections import abc
from dataclasses import replace

from tercet_worker.engine.messages import Request
from tercet_worker.engine.model_runner import ModelRunner
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk, DraftSequence, Sequence
from tercet_worker.engine.speculation.costs import AttentionCost
from tercet_worker.engine.speculation.proposer import Proposer, Track

_BENEFIT_OF_THE_DOUBT, _FIRST_RETRY_TOKENS = 6, 16


class _DraftTrack(Track):
    def __init__(self, request: Request) -> None:
        super().__init__(_BENEFIT_OF_THE_DOUBT)
        self.request = replace(
            request, adapter=None, sampling=replace(request.sampling, logprobs=None, prompt_logprobs=None)
        )
        self.retry_after = _FIRST_RETRY_TOKENS


class DraftModelProposer(Proposer):
    def __init__(self, runner: ModelRunner, config: SchedulerConfig, cost: float, attention: AttentionCost) -> None:
        self._runner, self._config, self.cost, self.attention = runner, config, cost, attention
        self._content: dict[int, bytes] = {}  # the hashes of the full blocks that this model has computed too

    def chance(self, sequence: Sequence) -> float:
        if sequence.request.embeds or sequence.request.images:
            return 0.0
        track: _DraftTrack = sequence.track or _DraftTrack(sequence.request)
        sequence.track, length = track, len(sequence.token_ids)
        if track.guesses and length > track.place:
            sequence.num_drafted = min(sequence.num_drafted, track.place + track.review(sequence))
        elif track.place and length > track.place + track.retry_after:  # only guessing shows whether it pays again
            track.hits, track.misses, track.place = _BENEFIT_OF_THE_DOUBT, 0, length
            track.retry_after *= 2
        return track.chance

    def guess(self, wanted: dict[Sequence, int]) -> list[abc.Sequence[int]]:
        supposed = {sequence: DraftSequence(sequence, (), sequence.track.request) for sequence in wanted}
        chunks = self._catch_up(supposed.values())
        while chunks:
            chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
            results, going = self._runner.finish(chunks, self._runner.forward(chunks)).results(), []
            for (ahead, start, end, _), result in zip(chunks, results, strict=True):
                assert isinstance(ahead, DraftSequence)
                self._note(real := ahead.real, start, end)
                if result.token_id is not None:
                    ahead.token_ids.append(result.token_id)
                    if len(ahead.token_ids) - len(real.token_ids) < wanted[real]:
                        going.append(Chunk(ahead, end, end + 1, samples=True))
            chunks = going
        for sequence, ahead in supposed.items():
            sequence.track.place = place = len(sequence.token_ids)
            sequence.track.guesses = ahead.token_ids[place:]
        return [sequence.track.guesses for sequence in wanted]

    def _catch_up(self, supposed: abc.Iterable[DraftSequence]) -> list[Chunk]:
        """A step's worth of what it has not read yet. A sequence that is left behind gets no guess this time."""
        chunks, budget, size = [], self._config.max_num_batched_tokens, self._config.block_size
        for ahead in supposed:
            real, length = ahead.real, len(ahead.token_ids)
            start = min(real.num_drafted, length - 1)
            while (index := start // size) < (length - 1) // size:
                if self._content.get(real.blocks[index]) != real.hash_of_block(index, size):
                    break
                start = (index + 1) * size
            if (end := min(length, start + budget)) > start:
                chunks.append(Chunk(ahead, start, end, samples=end == length))
                budget -= end - start
        return chunks

    def _note(self, real: Sequence, start: int, end: int) -> None:
        real.num_drafted, size = end, self._config.block_size
        for index in range(start // size, -(-end // size)):
            self._content.pop(real.blocks[index], None)
        whole = min(end, len(real.token_ids)) // size if self._config.prefix_caching else 0
        for index in range(max(0, start // size - 1), whole):  # the one before may have been filled by guesses
            self._content[real.blocks[index]] = real.hash_of_block(index, size)
