"""A request's progress, and the chunks in which steps compute it."""

import sys
import time
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

from tercet.model.block_hashes import BlockHasher
from tercet_worker.engine.messages import FinishReason, Request, TokenLogprobs
from tercet_worker.kv_cache.manager import BlockTable


class SortKey(NamedTuple):
    """A lower one is served first and preempted last."""

    priority: int
    start_tag: float  # of fair queueing between tenants
    arrival: int


_FIRST = SortKey(0, 0.0, 0)


class Sequence:
    __slots__ = (
        "arrival_time",
        "block_table",
        "cached_tokens",
        "draft_state",
        "fast_decode_until",
        "finished",
        "max_len",
        "num_computed",
        "num_draft_computed",
        "num_placeholders",
        "num_prompt",
        "num_scored",
        "preemptions",
        "queued_s",
        "request",
        "running",
        "short_rotary",
        "sort_key",
        "token_ids",
    )

    def __init__(self, request: Request, context_len: int = sys.maxsize, sort_key: SortKey = _FIRST) -> None:
        self.request, self.sort_key = request, sort_key
        self.token_ids = array("q", request.prompt_token_ids)
        self.token_ids.extend(request.output_token_ids)
        self.num_prompt = len(request.prompt_token_ids)
        self.max_len = min(self.num_prompt + request.sampling.max_tokens, context_len)
        self.running = self.finished = False
        self.num_computed = 0  # tokens that are in the cache, or will be after the steps scheduled so far
        self.num_placeholders = 0  # tokens that those steps will sample
        self.fast_decode_until = 0  # a decode step before this position needs nothing of the cache manager
        self.num_scored = 0  # prompt positions whose logprobs have been reported
        self.num_draft_computed = 0  # as `num_computed`, in a draft model's cache
        self.draft_state: Any = None  # the proposer's own
        self.cached_tokens: int | None = None  # set when first admitted
        self.arrival_time, self.queued_s = time.monotonic(), 0.0
        self.preemptions = 0  # since its last output
        self.choose_rotary(short=False)

    def choose_rotary(self, *, short: bool) -> None:
        """Only while it holds no blocks, since the factors decide what is in them."""
        request, self.short_rotary = self.request, short
        images, embeds, adapter = request.images, request.embeds, request.adapter
        hasher = BlockHasher(
            request.cache_scope,
            adapter.digest if adapter else "",
            embeds.digest if embeds else b"",
            {number: tile.digest for number, tile in images.tiles.items()} if images else None,
            images.rows_per_tile if images else 0,
            short_rotary=short,
        )
        self.block_table = BlockTable(self.token_ids, hasher)

    @property
    def num_output(self) -> int:
        return len(self.token_ids) - self.num_prompt

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_placeholders

    @property
    def has_work(self) -> bool:
        """False if it only waits for its last result."""
        return self.length < self.max_len if self.num_placeholders else self.num_computed < len(self.token_ids)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed, each to score the prompt token after it."""
        return (
            range(0) if self.request.sampling.prompt_logprobs is None else range(self.num_scored, self.num_prompt - 1)
        )

    def check_stop(self, end: int, token_id: int | None, error: str) -> FinishReason | None:
        """Whether it is finished, given the result of its chunk that ends at `end`."""
        sampling = self.request.sampling
        if error:  # no token could be chosen. Without constraints, only the model can be the cause
            return FinishReason.IMPASSE if self.request.guide or sampling.allowed_token_ids else FinishReason.ERROR
        if token_id is None:
            return FinishReason.LENGTH if end == len(self.token_ids) else None
        if token_id in sampling.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if end + 1 >= self.max_len else None


class DraftSequence(Sequence):
    """A sequence as it would be with some draft tokens. It has its parent's blocks, and all else that a step reads."""

    __slots__ = ("parent",)

    def __init__(self, parent: Sequence, draft_token_ids: Iterable[int], request: Request | None = None) -> None:
        self.parent, self.request, self.block_table = parent, request or parent.request, parent.block_table
        self.num_prompt, self.num_scored, self.token_ids = parent.num_prompt, parent.num_scored, parent.token_ids[:]
        self.token_ids.extend(draft_token_ids)
        self.short_rotary, self.finished = parent.short_rotary, False


class Chunk(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool


class ChunkResult(NamedTuple):
    token_id: int | None = None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    error: str = ""
    pooled: bytes = b""
