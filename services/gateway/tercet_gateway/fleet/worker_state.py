"""What a gateway knows of one worker: what it serves, what it has cached, and its load. There is no I/O here."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tercet.model.block_hashes import reusable_blocks
from tercet.runtime.fairness import LOWEST_PRIORITY
from tercet.v1 import worker_pb2 as pb
from tercet_gateway.fleet.model import ModelKey, pairing_key, worker_version

_STEPS_AHEAD = 8


@dataclass(eq=False)
class RoutingRequest:
    model_key: ModelKey
    tenant: str
    weight: float
    priority: int
    sequences: int
    prompt_tokens: int
    max_tokens: int = 0
    blocks: Callable[[pb.WorkerInfo], Sequence[int]] = lambda _: ()  # of its first prompt, as that worker names them
    numerics: str = ""  # a fingerprint to prefer, once the reply has begun
    is_failover: bool = False  # it has lost a worker, and has waited its turn once already
    remote_tokens: int = 0  # the most of one sequence's that another worker could compute for it
    size_class: int = 0  # see `size_class_of`


def size_class_of(sequences: int) -> int:
    """Rises by 1 for each eightfold in a request's inputs or choices. A request need not wait for its tenant's that are
    of a larger class, since those take their turns with it on the worker."""
    return (sequences.bit_length() - 1) // 3


class WorkerState:
    def __init__(self, first: pb.GenerateResponse) -> None:
        self.info = first.info
        self.pairing_key, self.version = pairing_key(self.info.model), worker_version(self.info)
        # Every request reads these of every worker, and a proto's fields are slow to read.
        self.names, self.context_len = tuple(self.info.model.names), self.info.model.context_len
        self.weights, self.numerics = self.info.weights_fingerprint, self.info.numerics_fingerprint
        self.role, self.block_format, self.block_size = self.info.role, self.info.block_format, self.info.block_size
        self.card_key = self.info.model.SerializeToString(deterministic=True)
        self.hashing = self.info.prefix_caching, self.block_size, self.info.short_rotary_len
        self._max_sequences = self.info.max_num_seqs + max(4, self.info.max_num_seqs // 4)
        self._max_unread = _STEPS_AHEAD * self.info.max_num_batched_tokens
        self.engine = "0"  # its number among its model's workers, for metrics
        self.retired = self.broken = self.silent = False
        self._spans = list(self.info.cache_spans) or [0]
        self.cached: set[int] = set()  # as `CacheChange` names them
        self.in_tiers: set[int] = set()  # likewise, what it can load from main memory or its folder
        self.pending_blocks: Counter[int] = Counter()  # blocks of prompts that are on their way to the cache
        self.reservations: dict[str, set[Reservation[WorkerState]]] = {}  # by tenant
        self.own_sequences = self.own_unread = 0
        self.recent = 0.0  # requests that this gateway has sent it lately
        self.on_change: Callable[[], None] = lambda: None
        self.on_versions: Callable[[Mapping[str, pb.ActiveVersion]], None] = lambda _: None
        self._adapters_version = -1
        self.update_known_adapters(first.adapters)
        self.update(first)

    @property
    def accepting(self) -> bool:
        return not (self.load.draining or self.retired or self.broken)

    @property
    def max_parallel(self) -> int:
        """Of one request's sequences. So others run beside a request for thousands of choices."""
        return max(1, self.info.max_num_seqs // 2)

    @property
    def sequences(self) -> int:
        return self.own_sequences + self.others.sequences

    @property
    def unread_tokens(self) -> int:
        return self.own_unread + self.others.unread_tokens

    @property
    def utilization(self) -> float:
        """At 1 it has all that it needs to stay busy, and more would only queue where nobody else can take it."""
        return max(self.sequences / self._max_sequences, self.unread_tokens / self._max_unread)

    def serves(self, model_key: ModelKey) -> bool:
        """Whether or not it is `accepting`."""
        return (
            model_key.pairing_key == self.pairing_key
            and model_key.name in self.names
            and model_key.context_len <= self.context_len
            and (not model_key.adapter or model_key.adapter in self.digests)
            and model_key.weights in ("", self.weights)
        )

    def has_waiting(self, routing: RoutingRequest) -> bool:
        """Whether the tenant has work here that has had no answer, is at least as urgent, and that this would queue
        behind. Beside its larger requests, a step's worth of the others may wait."""
        urgent = routing.priority if self.info.by_priority else max(routing.priority, LOWEST_PRIORITY - 1)
        reservations = self.reservations.get(routing.tenant, ())
        waiting = [one for one in reservations if one.unread_tokens and one.routing.priority <= urgent]
        peers = [one.unread_tokens for one in waiting if one.routing.size_class <= routing.size_class]
        return sum(peers) >= (self.info.max_num_batched_tokens if len(peers) < len(waiting) else 1)

    def match(self, blocks: Sequence[int], *, with_tiers: bool = False, with_pending: bool = True) -> int:
        """How many of these it would not have to compute."""
        cached, in_tiers = self.cached, self.in_tiers if with_tiers else ()
        pending = self.pending_blocks if with_pending else ()
        if self._spans == [0]:  # the same, and quicker for most models
            return bisect_left(blocks, True, key=lambda one: not (one in cached or one in pending or one in in_tiers))

        def has(group: int) -> Callable[[int], bool]:
            return lambda block: (name := block ^ group) in cached or name in pending or name in in_tiers

        return reusable_blocks(blocks, self._spans, list(map(has, range(len(self._spans)))), has_gaps=False)

    def kept_of(self, blocks: Sequence[int]) -> list[int]:
        """What it is sure to cache of a prompt: in each group, what is needed to go on from the end."""
        return [block ^ group for group, span in enumerate(self._spans) for block in blocks[-span:]]

    def update(self, response: pb.GenerateResponse) -> None:
        self.load, self.others, self.silent = response.load, response.others, False
        for change in response.cache_changes:
            self.cached.difference_update(change.removed)
            self.cached.update(change.added)
        for change in response.tier_changes:
            self.in_tiers.difference_update(change.removed)
            self.in_tiers.update(change.added)
        if response.HasField("adapters"):
            self.update_known_adapters(response.adapters)
        if response.active_versions:
            self.on_versions(response.active_versions)
        self.on_change()

    def update_known_adapters(self, reported: pb.Adapters) -> None:
        """They come both on the stream and in replies, which may overtake each other."""
        if reported.version > self._adapters_version:
            self.adapters, self._adapters_version = list(reported.adapters), reported.version
            self.adapters_by_name = {adapter.name: adapter for adapter in self.adapters}
            self.digests = {*reported.retired_digests, *(adapter.digest for adapter in reported.adapters)}

    def reservations_changed(self) -> None:
        self.on_change()


Worker = TypeVar("Worker", bound=WorkerState, covariant=True)


class BlockSource(NamedTuple, Generic[Worker]):
    """A worker that has more of a request's first prompt cached than its own has, or that is to read its prompts."""

    worker: Worker
    min_tokens: int  # that are worth a transfer
    cached_tokens: int = 0
    prefill: "Reservation[Worker] | None" = None


class Reservation(Generic[Worker]):
    """A request's part of a worker's load, from the moment that it is chosen."""

    def __init__(
        self,
        worker: Worker,
        routing: RoutingRequest,
        blocks: Sequence[int] = (),
        source: BlockSource[Worker] | None = None,
    ) -> None:
        self.worker, self.routing, self.source = worker, routing, source
        self.sequences = self.unread_tokens = 0
        self.held_back = 0  # sequences that wait for the request's others to finish
        self._cached_tokens = worker.match(blocks, with_tiers=True) * worker.info.block_size
        self._pending_blocks = worker.kept_of(blocks)
        worker.pending_blocks.update(self._pending_blocks)
        worker.reservations.setdefault(routing.tenant, set()).add(self)
        at_once = min(routing.sequences, worker.max_parallel)
        self.resize(at_once, routing.prompt_tokens * at_once // routing.sequences, routing.sequences - at_once)

    @property
    def is_prefilled_elsewhere(self) -> bool:
        return bool(self.source and self.source.prefill and self.source.prefill.sequences)

    def resize(self, sequences: int, unread_tokens: int, held_back: int = 0) -> None:
        if unread_tokens and self.is_prefilled_elsewhere:
            unread_tokens = min(unread_tokens, max(1, sequences) * self.worker.info.block_size)
        elif unread_tokens:
            unread_tokens = max(1, unread_tokens - self._cached_tokens)
        self.worker.own_sequences += sequences - self.sequences
        self.worker.own_unread += unread_tokens - self.unread_tokens
        self.sequences, self.unread_tokens, self.held_back = sequences, unread_tokens, held_back
        self.worker.reservations_changed()

    def answered(self) -> None:
        """By now the worker has said itself what it has cached."""
        pending_blocks = self.worker.pending_blocks
        for block in self._pending_blocks:
            pending_blocks[block] -= 1
            if not pending_blocks[block]:
                del pending_blocks[block]
        self._pending_blocks, self._cached_tokens = [], 0
        if self.source and self.source.prefill:
            self.source.prefill.close()

    def close(self) -> None:
        if self in (reservations := self.worker.reservations.get(self.routing.tenant, set())):
            reservations.remove(self)
            if not reservations:
                del self.worker.reservations[self.routing.tenant]
            self.answered()
            self.resize(0, 0)
