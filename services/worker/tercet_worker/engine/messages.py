"""What goes into the engine and what comes out. These mirror `worker.proto`, which explains each field."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain
from typing import NamedTuple

from tercet.model.block_hashes import BlockHasher
from tercet.model.media_items import MediaItem, MediaRows
from tercet_worker.config import LoraWeights, PoolingParams
from tercet_worker.kv_cache.spec import BlockName
from tercet_worker.structured_output.base import Guide


class TimestampRules(NamedTuple):
    first_token_id: int
    max_initial_index: int
    no_timestamps_token_id: int
    eos_token_id: int


@dataclass(frozen=True, slots=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: frozenset[int] = frozenset()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[Sequence[int]] = ()
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] = ()
    prompt_logprobs: int | None = None
    banned_sequences: Sequence[Sequence[int]] = ()
    banned_first_token_ids: Sequence[int] = ()
    timestamps: TimestampRules | None = None
    needs_logits_processor: bool = field(init=False, compare=False)  # some bias, penalty or ban applies

    def __post_init__(self) -> None:
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        bans = self.allowed_token_ids or self.bad_words or self.banned_sequences or self.min_tokens
        rules = self.banned_first_token_ids or self.timestamps
        object.__setattr__(self, "needs_logits_processor", bool(penalties or bans or rules or self.logit_bias))


class Embeds(NamedTuple):
    values: bytearray  # float32 [rows, hidden_size]
    digest: bytes


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt_token_ids: Sequence[int]
    sampling: SamplingParams
    output_token_ids: Sequence[int] = ()
    seed: int = 0
    choice_index: int = 0
    priority: int = 0
    cache_scope: bytes = b""
    guide: Guide | None = None
    embeds: Embeds | None = None
    media: MediaRows[MediaItem] | None = None
    adapter: LoraWeights | None = None
    pooling: PoolingParams | None = None  # then `sampling.max_tokens` is 0
    tenant: str = ""
    weight: float = 1.0
    loadable_tokens: int = 0  # a prefix of which a `LoadRequest` may get the blocks
    prefill_only: bool = False  # it samples nothing, reports each chunk, and holds its blocks until it is aborted

    def hasher(self, adapter_digest: str, *, short_rotary: bool) -> BlockHasher:
        """The gRPC process names blocks too, and there a request has only its adapter's digest."""
        embeds = self.embeds.digest if self.embeds else b""
        return BlockHasher(self.cache_scope, adapter_digest, embeds, self.media, short_rotary=short_rotary)

    def validation_error(self, vocab_size: int, hidden_size: int, context_len: int) -> str | None:
        """Why this cannot run. Gateways check first, but kernels index memory by these values, so none is trusted."""
        s = self.sampling
        tokens = (self.output_token_ids, s.stop_token_ids, s.logit_bias, s.allowed_token_ids)
        words = (*s.bad_words, *s.banned_sequences, *filter(None, (s.banned_first_token_ids, s.timestamps)))
        if any(ids and not 0 <= min(ids) <= max(ids) < vocab_size for ids in (*tokens, s.logprob_token_ids, *words)):
            return "a token id is outside the vocabulary"
        if not self.prompt_token_ids or not all(words):
            return "the prompt or a bad word is empty"
        num_rows = len(self.embeds.values) // (4 * hidden_size) if self.embeds else 0
        if self.media:
            num_rows = self.media.first_rows[-1] + self.media.items[-1].num_rows
        if not -num_rows <= min(self.prompt_token_ids) <= max(self.prompt_token_ids) < vocab_size:
            return "a prompt token is outside the vocabulary"
        if (self.embeds or self.media) and s.prompt_logprobs is not None:
            return "embeddings and media have no logprobs"
        if self.pooling and len(self.pooling.type_ids) not in (0, len(self.prompt_token_ids)):
            return "the type ids are not one for each token"
        if len(self.prompt_token_ids) + len(self.output_token_ids) + (self.pooling is None) > context_len:
            return "the sequence does not fit the context"
        if self.output_token_ids and len(self.output_token_ids) >= s.max_tokens:
            return "the sequence has already finished"
        numbers = (s.temperature, s.presence_penalty, s.frequency_penalty, s.repetition_penalty)
        in_range = (s.temperature == 0 or 1e-5 <= s.temperature <= 1e5) and 0 < s.top_p <= 1 and 0 <= s.min_p <= 1
        if not (
            in_range and s.repetition_penalty > 0 and all(map(math.isfinite, chain(numbers, s.logit_bias.values())))
        ):
            return "a sampling value is out of range"
        if not 1e-6 <= self.weight <= 1e6:
            return "the tenant's weight is out of range"
        return None


class FinishReason(Enum):
    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"
    IMPASSE = "impasse"


class TokenLogprobs(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    ranks: list[int]


class RequestOutput(NamedTuple):
    """What a step added to one request. Its last has a `finish_reason`; an aborted request gets no more."""

    id: int
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str = ""
    pooled: bytes = b""
    queued_s: float = 0.0
    preemptions: int = 0
    num_computed: int = 0  # tokens of the sequence that are in the cache


class LoadRequest(NamedTuple):
    """A request waits for these blocks, each after its index in the sequence, until the load is ended or dropped."""

    id: int
    request_id: int
    blocks: list[tuple[int, BlockName]]


class EngineStats(NamedTuple):
    """The fields have the names of those of `Load`."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    guessed_tokens: int = 0  # draft tokens that a step verified
    accepted_tokens: int = 0
    running_adapters: Sequence[str] = ()
    waiting_adapters: Sequence[str] = ()
    encoded_items: int = 0
