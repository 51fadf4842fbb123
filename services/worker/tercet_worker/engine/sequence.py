"""A request's progress, and the chunks in which steps compute it."""

import sys
import time
from array import array
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from typing import Any, NamedTuple

from tercet_worker.engine.media_layout import MediaLayout
from tercet_worker.engine.messages import FinishReason, Request, TokenLogprobs
from tercet_worker.kv_cache.block_table import BlockTable
from tercet_worker.kv_cache.spec import BlockName


class SortKey(NamedTuple):
    """A lower one is served first and preempted last."""

    priority: int = 0
    start_tag: float = 0.0  # of fair queueing between tenants
    arrival: int = 0


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    request: Request
    context_len: InitVar[int] = sys.maxsize
    sort_key: SortKey = field(default_factory=SortKey)
    token_ids: "array[int]" = field(init=False)  # the prompt, then the output
    num_prompt: int = field(init=False)
    max_len: int = field(init=False)
    block_table: BlockTable = field(init=False)
    layout: MediaLayout | None = None
    short_rotary: bool = False
    running: bool = False
    finished: bool = False
    num_computed: int = 0  # tokens that are in the cache, or will be after the steps scheduled so far
    num_placeholders: int = 0  # tokens that those steps will sample
    fast_decode_until: int = 0  # a decode step before this position needs nothing of the cache manager
    num_scored: int = 0  # prompt positions whose logprobs have been reported
    num_failed_steps: int = 0
    load_id: int = 0  # of the load that it waits for
    num_loads: int = 0
    awaited: tuple[int, BlockName] | None = None  # another's load, and the last block that it brings for this one too
    max_cached_tokens: int = sys.maxsize  # blocks that another worker computed for it do not count as cached
    draft_state: Any = None  # the proposer's own
    arrival_time: float = field(default_factory=time.monotonic)
    # The next output reports these three, and clears them.
    cached_tokens: int | None = None  # None until it is first admitted
    queued_s: float = 0.0
    preemptions: int = 0

    def __post_init__(self, context_len: int) -> None:
        self.token_ids = array("q", self.request.prompt_token_ids)
        self.num_prompt = len(self.token_ids)
        self.token_ids.extend(self.request.output_token_ids)
        self.max_len = min(self.num_prompt + self.request.sampling.max_tokens, context_len)
        if self.request.media:
            self.layout = MediaLayout(self.request.media, self.request.prompt_token_ids)
        self.choose_rotary(short=False)

    def choose_rotary(self, *, short: bool) -> None:
        """Only while it holds no blocks, since the factors decide what is in them."""
        request, self.short_rotary = self.request, short
        hasher = request.hasher(request.adapter.digest if request.adapter else "", short_rotary=short)
        self.block_table = BlockTable(self.token_ids, hasher, self.num_prompt)

    @property
    def num_output(self) -> int:
        return len(self.token_ids) - self.num_prompt

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_placeholders

    @property
    def has_work(self) -> bool:
        """False if it only waits for its last result, or for a load."""
        if self.load_id:
            return False
        return self.length < self.max_len if self.num_placeholders else self.num_computed < len(self.token_ids)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed, each to score the prompt token after it."""
        wanted = self.request.sampling.prompt_logprobs is not None
        return range(self.num_scored, self.num_prompt - 1) if wanted else range(0)

    def check_stop(self, end: int, token_id: int | None, error: str) -> FinishReason | None:
        """Whether it is finished, given the result of its chunk that ends at `end`."""
        sampling = self.request.sampling
        if error:  # no token could be chosen. Without constraints, only the model can be the cause
            return FinishReason.IMPASSE if self.request.guide or sampling.allowed_token_ids else FinishReason.ERROR
        if token_id is None:
            return FinishReason.LENGTH if end == len(self.token_ids) and not self.request.prefill_only else None
        if token_id in sampling.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if end + 1 >= self.max_len else None


class DraftSequence(Sequence):
    """A sequence as it would be with some draft tokens. It has its parent's blocks, and all else that a step reads.

    In a step that verifies them, their chunks follow their parent's, in order.
    """

    __slots__ = ("parent",)

    def __init__(self, parent: Sequence, draft_token_ids: Iterable[int], request: Request | None = None) -> None:
        self.parent, self.request, self.block_table = parent, request or parent.request, parent.block_table
        self.num_prompt, self.num_scored, self.token_ids = parent.num_prompt, parent.num_scored, parent.token_ids[:]
        self.token_ids.extend(draft_token_ids)
        self.short_rotary, self.layout, self.finished = parent.short_rotary, parent.layout, False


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
