"""Decides which tokens each step computes. It touches no tensors, and leaves blocks to the cache manager."""

import time
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, filterfalse
from operator import attrgetter

from tercet.model.media_items import MediaItem
from tercet.runtime import fairness
from tercet_worker.engine.loads import Loads
from tercet_worker.engine.messages import EngineStats, Request, RequestOutput
from tercet_worker.engine.sequence import Chunk, ChunkResult, DraftSequence, Sequence, SortKey
from tercet_worker.kv_cache.manager import CachedPrefix, KVCacheManager
from tercet_worker.kv_cache.plan import CacheGroup, CachePlan

_MAX_BLOCKS = 2**32 - 1  # that a worker can report. States alone hold almost any number of tokens
_sort_key = attrgetter("sort_key")
_new = tuple.__new__  # makes a named tuple in a third of the time that calling its class takes
_SHORT_STEP_TOKENS, _OTHERS_EXPECTED_S = 16, 10


@dataclass(frozen=True)
class SchedulerConfig:
    context_len: int
    num_pages: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    chunked_prefill: bool = True
    prefix_caching: bool = True
    by_priority: bool = False
    encoder_budget: int = 1 << 14  # a step's work on media items, in rows times layers
    whole_kinds: tuple[str, ...] = ()  # no chunk ends within such an item, so a step may pass its budget by one
    max_whole_rows: int = 0
    max_loras: int = 0  # different adapters among the running sequences
    max_prefill_tokens_with_decodes: int = 0  # if set, a lower budget for prompts in a step that also decodes
    short_rotary_len: int = 0  # a sequence of up to this many tokens gets the model's short rotary factors
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),)

    def __post_init__(self) -> None:
        # With these, any one sequence can run alone, so none can block the queue for ever.
        if self.num_pages < self.cache_plan.pages_for(self.context_len):
            raise ValueError("the cache is smaller than the context")
        if not self.chunked_prefill and self.max_num_batched_tokens < self.context_len:
            raise ValueError("without chunked prefill, a step must hold the whole context")

    @property
    def cache_plan(self) -> CachePlan:
        return CachePlan(self.block_size, self.cache_groups, not self.chunked_prefill, self.max_whole_rows)

    @property
    def max_rows(self) -> int:
        """Of one step."""
        return self.max_num_batched_tokens + self.max_whole_rows

    @property
    def num_blocks(self) -> int:
        """The tokens that the cache holds of sequences as long as the context, in blocks."""
        return min(self.cache_plan.num_tokens(self.num_pages, self.context_len) // self.block_size, _MAX_BLOCKS)

    @property
    def max_running(self) -> int:
        """Each running sequence needs a token of every step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)


class Scheduler:
    """Call `schedule`, compute the chunks, and pass their results to `update_from_output`.

    One more step may be scheduled before the last one's results are in. It then has rows for tokens that are not known
    yet, and some for sequences that turn out to have ended. Steps must run in order: a block may be reused at once.
    """

    def __init__(
        self, config: SchedulerConfig, is_encoded: Callable[[Request, MediaItem], bool] = lambda *_: True
    ) -> None:
        self.config, self._is_encoded, self._others_expected_until = config, is_encoded, 0.0
        self.now: float | None = None
        """The time by which it decides. Ranks must decide alike, so they all go by the first one's clock."""
        self.wanted_items: dict[Sequence, list[MediaItem]] = {}
        """What running sequences need encoded to go on, as of the last `schedule`."""
        self.kv_cache_manager = KVCacheManager(
            config.cache_plan, config.num_pages, prefix_caching=config.prefix_caching
        )
        self.loads = Loads(self.kv_cache_manager, config.block_size)
        self.running: list[Sequence] = []  # both are ordered by `sort_key`
        self.waiting: list[Sequence] = []
        self._by_id: dict[int, Sequence] = {}
        self._unsettled: dict[Sequence, None] = {}  # running ones that may hold what their last step left behind
        self._arrivals, self._clock = count(), fairness.VirtualClock()
        self._token_budget = 0  # what is left of the step that is being scheduled
        self._has_passed_budget = False
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._preemptions = 0
        self._draft_tokens = self._accepted_tokens = 0

    @property
    def idle(self) -> bool:
        return not self._by_id

    @property
    def stats(self) -> EngineStats:
        gauges = len(self.running), len(self.waiting), self.kv_cache_manager.usage
        totals = self._prompt_tokens, self._cached_tokens, self._generated_tokens, self._preemptions
        stats = EngineStats(*gauges, *totals, self._draft_tokens, self._accepted_tokens)
        if not self.config.max_loras:
            return stats
        return stats._replace(running_adapters=[*_loras(self.running)], waiting_adapters=[*_loras(self.waiting)])

    def add(self, request: Request) -> None:
        if self.idle:
            self._clock = fairness.VirtualClock()
        cost = fairness.cost(len(request.prompt_token_ids), request.sampling.max_tokens, 1, request.weight)
        priority = fairness.effective_priority(request.priority, by_priority=self.config.by_priority)
        if priority != fairness.LOWEST_PRIORITY:
            self._others_expected_until = self._time() + _OTHERS_EXPECTED_S
        key = SortKey(priority, self._clock.assign_start_tag(request.tenant, cost), next(self._arrivals))
        self._by_id[request.id] = sequence = Sequence(request, self.config.context_len, key)
        insort(self.waiting, sequence, key=_sort_key)

    def abort(self, request_id: int) -> None:
        if (sequence := self._by_id.pop(request_id, None)) is not None:
            self._remove(sequence)
            sequence.finished = True

    def end_load(self, load_id: int, cached_tokens: int | None) -> None:
        if sequence := self.loads.end(load_id, cached_tokens):
            self._requeue(sequence)

    def settle(self) -> None:
        """Publish the snapshots that the steps so far have taken, and release what no later step will read."""
        settle = self.kv_cache_manager.settle
        self._unsettled = {one: None for one in self._unsettled if not settle(one.block_table, one.num_computed)}

    def schedule(self) -> list[Chunk]:
        """Every running sequence gets a token, and prompts share what is left of the budget, in order."""
        if self._unsettled:
            self.settle()
        if self.config.short_rotary_len:
            self._requeue_outgrown()
        self._preempt_for_priority()
        has_lowest = any(queue and _is_lowest(queue[-1]) for queue in (self.running, self.waiting))
        if has_lowest and self._has_prompt_to_read() and (chunks := self._schedule(with_lowest=False)):
            return chunks
        return self._schedule(with_lowest=has_lowest)

    def _schedule(self, *, with_lowest: bool) -> list[Chunk]:
        """Sequences of the lowest priority get no part of a step in which another's prompt is read. While others keep
        arriving, their steps are short too, since a new prompt must wait for the step that is under way."""
        preemptions, running = self._preemptions, self.running
        left_out = running and _is_lowest(running[-1]) and not with_lowest
        is_short = with_lowest and self.config.chunked_prefill and self._time() < self._others_expected_until
        chunks = self._schedule_running(filterfalse(_is_lowest, running) if left_out else running, is_short=is_short)
        if self._preemptions == preemptions or not running:  # or the cache has no room for more
            chunks += self._schedule_waiting(with_lowest=with_lowest)
        return chunks

    def _time(self) -> float:
        return time.monotonic() if self.now is None else self.now

    def _has_prompt_to_read(self) -> bool:
        """Of a sequence above the lowest priority. One that waits for another to compute its prefix does not count."""
        if any(one.num_computed < one.num_prompt and not (_is_lowest(one) or one.load_id) for one in self.running):
            return True
        return any(not (_is_lowest(first) or self._cached_prefix(first).grows) for first in self.waiting[:1])

    def allocate_draft_slots(self, sequence: Sequence, num_tokens: int) -> int:
        """For draft tokens after a scheduled decode, at no other sequence's expense. Returns how many fit."""
        length = len(sequence.token_ids)
        end = min(length + num_tokens, self._max_computed(sequence))
        end = self.kv_cache_manager.allocate_draft_slots(sequence.block_table, length, end, grow=not self.waiting)
        self._settle_later(sequence)
        return max(0, end - length)

    def update_from_output(self, chunks: list[Chunk], results: list[ChunkResult]) -> list[RequestOutput]:
        outputs = []
        for (sequence, _, end, samples), result in zip(chunks, results, strict=True):
            token_id, logprobs, prompt_logprobs, error, pooled = result
            if type(sequence) is DraftSequence:
                # Its result counts only if the row before it counted, and sampled the draft token itself.
                draft_token_id, sequence = sequence.token_ids[-1], sequence.parent
                self._draft_tokens += 1
                if sequence.finished or len(sequence.token_ids) != end or sequence.token_ids[-1] != draft_token_id:
                    continue
                sequence.num_computed = end
                self._accepted_tokens += 1
            elif sequence.finished:
                continue
            else:
                sequence.num_placeholders -= samples
                sequence.num_scored += len(prompt_logprobs)
            if token_id is not None:
                sequence.token_ids.append(token_id)
                self._generated_tokens += 1
            request_id = sequence.request.id
            if finish := sequence.check_stop(end, token_id, error):
                self.abort(request_id)
            if finish or token_id is not None or prompt_logprobs or sequence.request.prefill_only:
                tokens, scores = () if token_id is None else (token_id,), (logprobs,) if logprobs else ()
                cached, queued_s, evicted = sequence.cached_tokens or 0, sequence.queued_s, sequence.preemptions
                row = request_id, tokens, scores, prompt_logprobs, cached, finish, error, pooled, queued_s, evicted, end
                outputs.append(_new(RequestOutput, row))
                sequence.cached_tokens = sequence.queued_s = sequence.preemptions = 0
        return outputs

    def reset_cache(self) -> None:
        """Recompute everything, after a step that left blocks unwritten. Earlier steps' results must be in."""
        while self.running:
            self.running[-1].num_placeholders = 0
            self._preempt(self.running[-1])
        self.kv_cache_manager.reset_prefix_cache()

    def _schedule_running(self, running: Iterable[Sequence], *, is_short: bool) -> list[Chunk]:
        config, chunks, slow = self.config, list[Chunk](), list[Sequence]()
        for sequence in running:  # a preemption only shortens it from the end
            if (start := sequence.num_computed) < sequence.fast_decode_until:
                sequence.num_computed = start + 1
                sequence.num_placeholders += 1
                chunks.append(_new(Chunk, (sequence, start, start + 1, True)))
            elif sequence.has_work and self._allocate_or_preempt(sequence):
                slow.append(sequence)
        self._token_budget = config.max_num_batched_tokens - len(chunks) - len(slow)
        self.wanted_items, self._has_passed_budget = {}, False
        if config.max_prefill_tokens_with_decodes and (chunks or any(one.fast_decode_until for one in slow)):
            self._token_budget = min(self._token_budget, config.max_prefill_tokens_with_decodes)
        if is_short:
            self._token_budget = min(self._token_budget, max(_SHORT_STEP_TOKENS, config.max_num_batched_tokens // 32))
        for sequence in slow:
            self._token_budget += 1  # the one that was set aside for it
            chunks += self._schedule_chunk(sequence)
        return chunks

    def _schedule_waiting(self, *, with_lowest: bool) -> list[Chunk]:
        chunks, index, lacks_lora_slot = list[Chunk](), 0, False
        while index < len(self.waiting) and self._token_budget and len(self.running) < self.config.max_running:
            if _is_lowest(self.waiting[index]) and not with_lowest:
                break
            # Once one waits for a LoRA slot, only the base model's sequences pass it, so that a slot does come free.
            if (sequence := self.waiting[index]).request.adapter and (
                lacks_lora_slot or not self._has_lora_slot(sequence)
            ):
                index, lacks_lora_slot = index + 1, True
                continue
            self._choose_rotary(sequence)
            if (sequence.layout and self._follows_another(sequence)) or (
                self.loads and self.loads.bring_blocks_of(sequence)
            ):
                index += 1
                continue
            if sequence.num_placeholders or not self._admit(sequence):
                break
            insort(self.running, self.waiting.pop(index), key=_sort_key)
            if not sequence.load_id:
                chunks += self._schedule_chunk(sequence)
        return chunks

    def _follows_another(self, sequence: Sequence) -> bool:
        """A running sequence is held up by an item that this one has too. It waits, to find their prefix cached."""
        assert sequence.layout is not None
        scope, digests = sequence.request.cache_scope, sequence.layout.digests
        wanted = self.wanted_items.items()
        return any(items[0].digest in digests and other.request.cache_scope == scope for other, items in wanted)

    def _admit(self, sequence: Sequence) -> bool:
        if (prefix := self._cached_prefix(sequence)).grows:
            return False
        if sequence.request.loadable_tokens and self.loads.begin(sequence, prefix.num_tokens):
            sequence.running = True
            return True
        if not self.config.chunked_prefill and sequence.length - prefix.num_tokens > self._token_budget:
            return False
        if not self.kv_cache_manager.admit(sequence.block_table, sequence.length, prefix):
            return False
        sequence.running, sequence.num_computed = True, prefix.num_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(prefix.num_tokens, sequence.num_prompt, sequence.max_cached_tokens)
            sequence.queued_s = time.monotonic() - sequence.arrival_time
            self._clock.advance(sequence.sort_key.start_tag)
            self._prompt_tokens += sequence.num_prompt
            self._cached_tokens += sequence.cached_tokens
        return True

    def _choose_rotary(self, sequence: Sequence) -> None:
        if (short := sequence.length <= self.config.short_rotary_len) != sequence.short_rotary:
            sequence.choose_rotary(short=short)

    def _cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        self._choose_rotary(sequence)
        # The cache holds no logits, so the last token, and any that is yet to be scored, must be computed.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.token_ids) - 1
        return self.kv_cache_manager.find_cached_prefix(sequence.block_table, reusable)

    def _schedule_chunk(self, sequence: Sequence) -> list[Chunk]:
        """There is none if it has to wait at a media item."""
        start, table = sequence.num_computed, sequence.block_table
        if (end := start + self._spend_budget(sequence)) == start:
            return []
        sequence.num_computed = end
        self.kv_cache_manager.schedule(table, start, end)
        self._settle_later(sequence)
        if samples := end == sequence.length and sequence.request.sampling.max_tokens > 0:
            sequence.num_placeholders += 1
            sequence.fast_decode_until = min(self.kv_cache_manager.next_boundary(table), self._max_computed(sequence))
        return [Chunk(sequence, start, end, samples)]

    def _settle_later(self, sequence: Sequence) -> None:
        if not self.kv_cache_manager.keeps_everything:
            self._unsettled[sequence] = None

    def _spend_budget(self, sequence: Sequence) -> int:
        """Returns the size of its chunk."""
        start = sequence.num_computed
        if (size := min(sequence.length - start, self._token_budget)) > 1:
            size = self.kv_cache_manager.extend(sequence.block_table, start + size) - start
        if sequence.layout and start < sequence.num_prompt and self.config.chunked_prefill:
            size = self._end_among_items(sequence, start + size) - start
        self._has_passed_budget |= size > self._token_budget
        self._token_budget = max(0, self._token_budget - size)
        return size

    def next_items(self) -> Iterator[tuple[Request, MediaItem]]:
        """The item that each running sequence is reading, or will read first."""
        for one in self.running:
            if one.layout and (run := next(iter(one.layout.runs_within(one.num_computed, one.length)), None)):
                yield one.request, run.item

    def _end_among_items(self, sequence: Sequence, end: int) -> int:
        """A chunk stops before an item that is not encoded yet, and takes all or none of one that must be whole."""
        assert sequence.layout is not None
        start, request, wanted = sequence.num_computed, sequence.request, dict[bytes, MediaItem]()
        for run in sequence.layout.runs_within(start, end):
            before = max(start, run.start)
            if not self._is_encoded(request, run.item):
                wanted[run.item.digest], end = run.item, min(end, before)
            elif not wanted and run.end > end and run.item.kind in self.config.whole_kinds:
                extend = self.kv_cache_manager.extend
                fits = not self._has_passed_budget and extend(sequence.block_table, run.end) == run.end
                end = run.end if fits else before
        if wanted:
            self.wanted_items[sequence] = list(wanted.values())
        return end

    def _max_computed(self, sequence: Sequence) -> int:
        """The most tokens that it can come to have in the cache, with the rotary factors that it has."""
        most = sequence.max_len - 1
        return min(most, self.config.short_rotary_len) if sequence.short_rotary else most

    def _has_lora_slot(self, sequence: Sequence) -> bool:
        if (adapter := sequence.request.adapter) is None:
            return True
        in_use = _loras(self.running)
        return adapter.digest in in_use or len(in_use) < self.config.max_loras

    def _allocate_or_preempt(self, sequence: Sequence) -> bool:
        """Find a slot for its newest token, by preempting the last sequences. False if it is one of them."""
        table, start = sequence.block_table, sequence.num_computed
        while sequence.running and not self.kv_cache_manager.allocate_slots(table, start, sequence.length):
            self._preempt(self.running[-1])
        return sequence.running

    def _preempt_for_priority(self) -> None:
        """A sequence does not wait for room that those of a lower priority hold."""
        cache, running = self.kv_cache_manager, self.running
        while self.waiting and running and (first := self.waiting[0]).sort_key.priority < running[-1].sort_key.priority:
            priority, prefix = first.sort_key.priority, self._cached_prefix(first)
            lower = (other.block_table for other in running if other.sort_key.priority > priority)
            if not cache.might_admit_after_freeing(first.length, prefix, lower):
                return
            if cache.can_admit(first.length, prefix) and len(running) < self.config.max_running:
                if not self._has_lora_slot(first):
                    self._free_a_lora_slot(priority)
                return
            self._preempt(running[-1])

    def _free_a_lora_slot(self, priority: int) -> None:
        """Preempt the users of the last adapter that only sequences of a lower priority use."""
        needed = _loras(other for other in self.running if other.sort_key.priority <= priority)
        users = [(other, adapter.digest) for other in self.running if (adapter := other.request.adapter)]
        victim = next((digest for _, digest in reversed(users) if digest not in needed), None)
        for other, digest in users:
            if digest == victim:
                self._preempt(other)

    def _requeue_outgrown(self) -> None:
        """A sequence that has grown too long for the short rotary factors needs all its keys computed again."""
        for sequence in self.running[:]:
            if sequence.short_rotary and sequence.length > self.config.short_rotary_len and sequence.has_work:
                self._requeue(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self._preemptions += 1
        sequence.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._remove(sequence)
        insort(self.waiting, sequence, key=_sort_key)

    def _remove(self, sequence: Sequence) -> None:
        """Take it out of its queue, and free its cache."""
        queue = self.running if sequence.running else self.waiting
        del queue[bisect_left(queue, sequence.sort_key, key=_sort_key)]
        self.kv_cache_manager.free(sequence.block_table, sequence.num_computed)
        if sequence.load_id:
            self.loads.drop(sequence)
        self._unsettled.pop(sequence, None)
        self.wanted_items.pop(sequence, None)
        sequence.running = False
        sequence.num_computed = sequence.fast_decode_until = 0


def _loras(sequences: Iterable[Sequence]) -> set[str]:
    return {adapter.digest for sequence in sequences if (adapter := sequence.request.adapter)}


def _is_lowest(sequence: Sequence) -> bool:
    return sequence.sort_key.priority == fairness.LOWEST_PRIORITY
