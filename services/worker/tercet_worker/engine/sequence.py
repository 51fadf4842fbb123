"""A request's progress."""

import time
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

from tercet.model.block_hashes import BlockHasher
from tercet_worker.engine.messages import Request


class Sequence:
    __slots__ = (
        "_chain",
        "arrived",
        "blocks",
        "cached_tokens",
        "done",
        "num_awaited",
        "num_computed",
        "num_drafted",
        "num_prompt",
        "num_published",
        "num_scored",
        "plain_until",
        "preemptions",
        "queued_s",
        "rank",
        "request",
        "short_rotary",
        "token_ids",
        "track",
    )

    def __init__(self, request: Request, rank: tuple[int, float, int]) -> None:
        self.request = request
        self.rank = rank  # priority, fair turn and arrival. Lower is served first and preempted last
        self.token_ids = array("q", request.prompt_token_ids)
        self.token_ids.extend(request.output_token_ids)
        self.num_prompt = len(request.prompt_token_ids)
        self.num_computed = 0  # tokens whose keys and values are in `blocks`, or will be by the steps planned
        self.num_awaited = 0  # tokens that those steps will add
        self.num_published = 0  # blocks offered to the prefix cache
        self.plain_until = 0  # before this position a step adds a token, and needs nothing else of the scheduler
        self.num_drafted = 0  # as `num_computed`, in a draft model's cache
        self.track: Any = None  # what speculation keeps of it
        self.done = False
        self.num_scored = 0  # prompt positions whose logprobs have been reported
        self.blocks = array("q")
        self.cached_tokens: int | None = None  # set when first admitted
        self.arrived, self.queued_s = time.monotonic(), 0.0
        self.preemptions = 0  # since its last update
        self.choose_rotary(short=False)

    def choose_rotary(self, *, short: bool) -> None:
        """Only while it holds no blocks, since the factors decide what is in them."""
        request, self.short_rotary = self.request, short
        images, embeds, adapter = request.images, request.embeds, request.adapter
        self._chain = BlockHasher(
            request.cache_scope,
            adapter.digest if adapter else "",
            embeds.digest if embeds else b"",
            {number: tile.digest for number, tile in images.tiles.items()} if images else None,
            images.rows_per_tile if images else 0,
            short_rotary=short,
        )

    @property
    def num_output(self) -> int:
        return len(self.token_ids) - self.num_prompt

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_awaited

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed, each to score the prompt token after it."""
        return (
            range(0) if self.request.sampling.prompt_logprobs is None else range(self.num_scored, self.num_prompt - 1)
        )

    def hash_of_block(self, index: int, block_size: int) -> bytes:
        return self._chain.hash_of_block(self.token_ids, index, block_size)


class DraftSequence(Sequence):
    """A sequence as it would be with some more tokens. It has the real one's blocks, and all that a step reads."""

    __slots__ = ("real",)

    def __init__(self, real: Sequence, guesses: Iterable[int], request: Request | None = None) -> None:
        self.real, self.request, self.blocks, self.done = real, request or real.request, real.blocks, False
        self.num_prompt, self.num_scored, self.token_ids = real.num_prompt, real.num_scored, real.token_ids[:]
        self.token_ids.extend(guesses)
        self.short_rotary = real.short_rotary


class Chunk(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
