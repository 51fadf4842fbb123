"""Decides which tokens each step computes. It touches no tensors."""

import sys
import time
from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from tercet.runtime import fairness
from tercet_worker.engine.messages import EngineStats, FinishReason, Request, RequestOutput, TokenLogprobs
from tercet_worker.engine.sequence import Chunk, DraftSequence, Sequence
from tercet_worker.kv_cache.manager import KVCacheManager

_rank = attrgetter("rank")
_new = tuple.__new__  # makes a named tuple in a third of the time that calling its class takes


@dataclass(frozen=True)
class SchedulerConfig:
    context_len: int
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    chunked_prefill: bool = True
    prefix_caching: bool = True
    by_priority: bool = False
    max_tiles: int = 1  # of images, in a step. Each costs as much as hundreds of tokens
    max_loras: int = 0  # among the running sequences
    max_prefill_tokens_with_decodes: int = (
        0  # if set, the most of prompts in a step that some stream's next token waits for
    )
    short_rotary_len: int = 0  # a sequence of up to this many tokens gets the model's short rotary factors

    def __post_init__(self) -> None:
        # With these, any one sequence can run alone, so none can block the queue for ever.
        if self.num_blocks * self.block_size < self.context_len:
            raise ValueError("the cache is smaller than the context")
        if not self.chunked_prefill and self.max_num_batched_tokens < self.context_len:
            raise ValueError("without chunked prefill, a step must hold the whole context")

    @property
    def max_running(self) -> int:
        """Each needs a token of every step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)


class Result(NamedTuple):
    """What a step found for one chunk."""

    token_id: int | None = None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    error: str = ""
    pooled: bytes = b""


class Scheduler:
    """Call `plan`, compute the chunks, then `settle` them (or `restart`).

    One more step may be planned before the last is settled. It then has rows for tokens that are not known yet, and
    some for sequences that turn out to have ended. Steps must run in order, since a block may be reused at once.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.kv_cache_manager = KVCacheManager(
            config.num_blocks, config.block_size, prefix_caching=config.prefix_caching
        )
        self.pool = self.kv_cache_manager.block_pool
        self.running: list[Sequence] = []  # both in order of rank
        self.waiting: list[Sequence] = []
        self._by_id: dict[int, Sequence] = {}
        self._arrivals, self._clock = count(), fairness.VirtualClock()
        self._tiles_left = 0  # in the step that is being planned
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._preemptions = 0
        self._guessed_tokens = self._accepted_tokens = 0

    @property
    def idle(self) -> bool:
        return not self._by_id

    @property
    def stats(self) -> EngineStats:
        usage = 1 - self.pool.num_free / self.pool.num_blocks
        totals = self._prompt_tokens, self._cached_tokens, self._generated_tokens, self._preemptions
        load = EngineStats(
            len(self.running), len(self.waiting), usage, *totals, self._guessed_tokens, self._accepted_tokens
        )
        if not self.config.max_loras:
            return load
        return load._replace(running_adapters=[*_adapters(self.running)], waiting_adapters=[*_adapters(self.waiting)])

    def add(self, request: Request) -> None:
        if self.idle:
            self._clock = fairness.VirtualClock()
        cost = fairness.cost(len(request.prompt_token_ids), request.sampling.max_tokens, 1, request.weight)
        turn = self._clock.assign_start_tag(request.tenant, cost)
        sequence = Sequence(request, (request.priority if self.config.by_priority else 0, turn, next(self._arrivals)))
        self._by_id[request.id] = sequence
        insort(self.waiting, sequence, key=_rank)

    def abort(self, request_id: int) -> None:
        if (sequence := self._by_id.pop(request_id, None)) is not None:
            queue = self.running if sequence.blocks else self.waiting
            del queue[bisect_left(queue, sequence.rank, key=_rank)]
            self._release(sequence)
            sequence.done = True

    def plan(self) -> list[Chunk]:
        """Every running sequence gets a token; prompts share what is left of the budget, in order of rank."""
        if self.config.short_rotary_len:
            self._requeue_outgrown()
        self._make_way()
        preemptions, chunks, others = self._preemptions, list[Chunk](), list[Sequence]()
        for sequence in self.running:  # a preemption only shortens it from the end
            if (start := sequence.num_computed) < sequence.plain_until:
                sequence.num_computed = start + 1
                sequence.num_awaited += 1
                chunks.append(_new(Chunk, (sequence, start, start + 1, True)))
            elif self._has_work(sequence) and self._grow(sequence):
                others.append(sequence)
        budget = self.config.max_num_batched_tokens - len(chunks) - len(others)
        if self.config.max_prefill_tokens_with_decodes and (chunks or any(other.plain_until for other in others)):
            budget = min(budget, self.config.max_prefill_tokens_with_decodes)
        self._tiles_left = self.config.max_tiles
        for sequence in others:
            size, budget = self._spend(sequence, budget + 1)
            chunks.append(self._take(sequence, size))
        most, index = self.config.max_running, 0
        while index < len(self.waiting) and budget and len(self.running) < most and self._preemptions == preemptions:
            # Once one waits for an adapter's slot, only the base model's pass it, so that a slot does come free.
            if (sequence := self.waiting[index]).request.adapter and (index or not self._has_slot(sequence)):
                index += 1
                continue
            if sequence.num_awaited or not self._admit(sequence, budget):
                break
            insort(self.running, self.waiting.pop(index), key=_rank)
            size, budget = self._spend(sequence, budget)
            chunks.append(self._take(sequence, size))
        return chunks

    def make_room(self, sequence: Sequence, num_guesses: int) -> int:
        """For guesses after a planned step's last token, at no other sequence's expense. Returns how many fit."""
        size, length = self.config.block_size, len(sequence.token_ids)
        end = min(length + num_guesses, self._most_computed(sequence))
        if not self.waiting and (missing := -(-end // size) - len(sequence.blocks)) > 0:
            sequence.blocks.extend(self.pool.acquire(missing) or ())
        return max(0, min(end, len(sequence.blocks) * size) - length)

    def settle(self, chunks: list[Chunk], results: list[Result]) -> list[RequestOutput]:
        updates = []
        for (sequence, _, end, samples), result in zip(chunks, results, strict=True):
            token_id, logprobs, prompt_logprobs, error, pooled = result
            if type(sequence) is DraftSequence:
                # Its token counts only if the row before it counted, and drew the very token that was guessed.
                guess, sequence = sequence.token_ids[-1], sequence.real
                self._guessed_tokens += 1
                if sequence.done or len(sequence.token_ids) != end or sequence.token_ids[-1] != guess:
                    continue
                sequence.num_computed = end
                self._accepted_tokens += 1
            elif sequence.done:
                continue
            else:
                sequence.num_awaited -= samples
                sequence.num_scored += len(prompt_logprobs)
            if token_id is not None:
                sequence.token_ids.append(token_id)
                self._generated_tokens += 1
            finish = _failure(sequence) if error else self._finish(sequence, token_id, end)
            if finish:
                self.abort(sequence.request.id)
            if finish or token_id is not None or prompt_logprobs:
                tokens, scores = () if token_id is None else (token_id,), (logprobs,) if logprobs else ()
                news = tokens, scores, prompt_logprobs, sequence.cached_tokens or 0, finish, error, pooled
                updates.append(
                    _new(RequestOutput, (sequence.request.id, *news, sequence.queued_s, sequence.preemptions))
                )
                sequence.cached_tokens = sequence.queued_s = sequence.preemptions = 0
        return updates

    def restart(self) -> None:
        """Distrust the whole cache, after a step that left blocks unwritten. Earlier steps must be settled."""
        while self.running:
            self.running[-1].num_awaited = 0
            self._preempt(self.running[-1])
        self.pool.reset_prefix_cache()

    def _finish(self, sequence: Sequence, token_id: int | None, end: int) -> FinishReason | None:
        sampling = sequence.request.sampling
        if token_id is None:
            return FinishReason.LENGTH if end == len(sequence.token_ids) else None
        if token_id in sampling.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if end >= sequence.plain_until and end + 1 >= self._full_length(sequence) else None

    def _full_length(self, sequence: Sequence) -> int:
        return min(sequence.num_prompt + sequence.request.sampling.max_tokens, self.config.context_len)

    def _most_computed(self, sequence: Sequence) -> int:
        """The most tokens whose keys it can come to need, with the rotary factors that it has."""
        most = self._full_length(sequence) - 1
        return min(most, self.config.short_rotary_len) if sequence.short_rotary else most

    def _has_work(self, sequence: Sequence) -> bool:
        """Not if it only waits for its last result."""
        if sequence.num_awaited:
            return sequence.length < self._full_length(sequence)
        return sequence.num_computed < len(sequence.token_ids)

    def _spend(self, sequence: Sequence, budget: int) -> tuple[int, int]:
        """The size of its chunk, and the budget that is left. A prompt that stops at a tile leaves none, as one that
        stops at the budget does, so that a later one with the same prefix waits to find it cached."""
        start = sequence.num_computed
        size = min(sequence.length - start, budget)
        if (images := sequence.request.images) and self.config.chunked_prefill:
            last = None
            for place, token_id in enumerate(sequence.token_ids[start : start + size]):
                if token_id < 0 and (number := images.locate(token_id)[0]) != last:
                    if self._tiles_left <= 0 and place:
                        return place, 0
                    last, self._tiles_left = number, self._tiles_left - 1
        return size, budget - size

    def _has_slot(self, sequence: Sequence) -> bool:
        """Whether a step has room for its adapter."""
        if (adapter := sequence.request.adapter) is None:
            return True
        in_use = _adapters(self.running)
        return adapter.digest in in_use or len(in_use) < self.config.max_loras

    def _requeue_outgrown(self) -> None:
        """A sequence that has grown too long for the short rotary factors needs all its keys computed again."""
        for sequence in self.running[:]:
            if sequence.short_rotary and sequence.length > self.config.short_rotary_len and self._has_work(sequence):
                self._requeue(sequence)

    def _make_way(self) -> None:
        """A sequence does not wait for room that those of a lower priority hold."""
        while self.waiting and self.running and self.waiting[0].rank[0] < self.running[-1].rank[0]:
            first = self.waiting[0]
            num_new, cached = self._blocks_needed(first)
            if num_new > self.pool.num_free + sum(len(o.blocks) for o in self.running if o.rank[0] > first.rank[0]):
                return  # all that they hold would not be enough
            if not (self.pool.has_room(num_new, cached) and len(self.running) < self.config.max_running):
                self._preempt(self.running[-1])
                continue
            if not self._has_slot(first):
                urgent = _adapters([other for other in self.running if other.rank[0] <= first.rank[0]])
                others = [(other, its.digest) for other in self.running if (its := other.request.adapter)]
                yielding = next((digest for _, digest in reversed(others) if digest not in urgent), None)
                for other in [other for other, digest in others if digest == yielding]:
                    self._preempt(other)
            return

    def _grow(self, sequence: Sequence) -> bool:
        """Give it room for its newest token, at the expense of those that rank last. False if it is one of them."""
        while sequence.blocks and sequence.length > len(sequence.blocks) * self.config.block_size:
            if blocks := self.pool.acquire(1):
                sequence.blocks.extend(blocks)
            else:
                self._preempt(self.running[-1])
        return bool(sequence.blocks)

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self._preemptions += 1
        sequence.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        del self.running[bisect_left(self.running, sequence.rank, key=_rank)]
        self._release(sequence)
        insort(self.waiting, sequence, key=_rank)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.num_computed = sequence.plain_until = sequence.num_drafted = 0

    def _blocks_needed(self, sequence: Sequence) -> tuple[int, list[int]]:
        """To admit a waiting sequence: how many new blocks, and which from the prefix cache."""
        size, cached = self.config.block_size, []
        if (short := sequence.length <= self.config.short_rotary_len) != sequence.short_rotary:
            sequence.choose_rotary(short=short)
        if self.config.prefix_caching:
            # The cache holds no logits, so the last token, and any that is yet to be scored, must be computed.
            reusable = sequence.unscored.start if sequence.unscored else len(sequence.token_ids) - 1
            cached = self.pool.find(sequence.hash_of_block(index, size) for index in range(reusable // size))
        return -(-sequence.length // size) - len(cached), cached

    def _admit(self, sequence: Sequence, budget: int) -> bool:
        """Take blocks for all the tokens at once, so that a prompt is never begun only to be preempted for room."""
        size, (num_new, cached) = self.config.block_size, self._blocks_needed(sequence)
        if not self.config.chunked_prefill and sequence.length - len(cached) * size > budget:
            return False
        if (blocks := self.pool.acquire(num_new, cached)) is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.num_computed, sequence.num_published = len(cached) * size, len(cached)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.num_computed, sequence.num_prompt)
            sequence.queued_s = time.monotonic() - sequence.arrived
            self._clock.advance(sequence.rank[1])
            self._prompt_tokens += sequence.num_prompt
            self._cached_tokens += sequence.cached_tokens
        return True

    def _take(self, sequence: Sequence, num_tokens: int) -> Chunk:
        """Blocks are published before they are computed. Each layer writes all of a step's keys before it reads any,
        so prompts that arrive together can share a prefix within the one step that computes it."""
        start, end, size = sequence.num_computed, sequence.num_computed + num_tokens, self.config.block_size
        while (
            self.config.prefix_caching and (index := sequence.num_published) < min(end, len(sequence.token_ids)) // size
        ):
            self.pool.publish(sequence.blocks[index], sequence.hash_of_block(index, size))
            sequence.num_published += 1
        samples = end == sequence.length and sequence.request.sampling.max_tokens > 0
        sequence.num_computed = end
        sequence.num_awaited += samples
        if samples:
            next_published = (sequence.num_published + 1) * size - 1 if self.config.prefix_caching else sys.maxsize
            sequence.plain_until = min(len(sequence.blocks) * size, next_published, self._most_computed(sequence))
        return Chunk(sequence, start, end, samples)


def _adapters(sequences: list[Sequence]) -> set[str]:
    return {adapter.digest for sequence in sequences if (adapter := sequence.request.adapter)}


def _failure(sequence: Sequence) -> FinishReason:
    """Why no token could be chosen. Without constraints, only the model can be at fault."""
    return (
        FinishReason.IMPASSE
        if sequence.request.guide or sequence.request.sampling.allowed_token_ids
        else FinishReason.ERROR
    )
