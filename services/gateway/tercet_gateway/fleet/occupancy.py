"""What a gateway knows of one worker: what it serves, what it has cached, and who sits on it. There is no I/O here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tercet.v1 import worker_pb2 as pb
from tercet_gateway.fleet.model import Kind, kind, worker_version

_STEPS_AHEAD = 8


class Fit(NamedTuple):
    """Which workers can serve a request."""

    name: str
    kind: Kind
    context_len: int
    adapter: str = ""
    weights: str = ""  # a fingerprint, once the reply has begun


@dataclass(eq=False)
class Need:
    fit: Fit
    tenant: str
    weight: float
    priority: int
    sequences: int
    prompt_tokens: int
    max_tokens: int = 0
    blocks: Callable[[pb.WorkerInfo], Sequence[int]] = lambda _: ()  # of its first prompt, as that worker names them
    numerics: str = ""  # a fingerprint to prefer, once the reply has begun
    again: bool = False  # it has lost a worker, and has waited its turn once already
    scale: int = 0  # see `scale_of`


def scale_of(sequences: int) -> int:
    """Rises by 1 for each eightfold in a request's inputs or choices. A request need not wait for its tenant's that are
    of a larger scale, since those take their turns with it on the worker."""
    return (sequences.bit_length() - 1) // 3


class Occupancy:
    def __init__(self, first: pb.GenerateResponse) -> None:
        self.info, self.kind, self.version = first.info, kind(first.info.model), worker_version(first.info)
        self.engine = "0"  # its number among its model's workers, for metrics
        self.retired = self.broken = self.quiet = False
        self.cached: set[int] = set()
        self.promised: Counter[int] = Counter()  # blocks of prompts that are on their way to the cache
        self.seats: dict[str, set[Seat[Occupancy]]] = {}  # by tenant
        self.own_sequences = self.own_unread = 0
        self.recent = 0.0  # requests that this gateway has sent it lately
        self.on_change: Callable[[], None] = lambda: None
        self.on_versions: Callable[[Mapping[str, pb.ActiveVersion]], None] = lambda _: None
        self._adapters_version = -1
        self.take_adapters(first.adapters)
        self.hear(first)

    @property
    def accepting(self) -> bool:
        return not (self.load.draining or self.retired or self.broken)

    @property
    def most_at_once(self) -> int:
        """Of one request's sequences. So others run beside a request for thousands of choices."""
        return max(1, self.info.max_num_seqs // 2)

    @property
    def sequences(self) -> int:
        return self.own_sequences + self.others.sequences

    @property
    def unread_tokens(self) -> int:
        return self.own_unread + self.others.unread_tokens

    @property
    def fullness(self) -> float:
        """At 1 it has all that it needs to stay busy, and more would only queue where nobody else can take it."""
        seats = self.info.max_num_seqs + max(4, self.info.max_num_seqs // 4)
        return max(self.sequences / seats, self.unread_tokens / (_STEPS_AHEAD * self.info.max_num_batched_tokens))

    def serves(self, fit: Fit) -> bool:
        """Whether or not it is `accepting`."""
        return (
            fit.kind == self.kind
            and fit.name in self.info.model.names
            and fit.context_len <= self.info.model.context_len
            and (not fit.adapter or fit.adapter in self.digests)
            and fit.weights in ("", self.info.weights_fingerprint)
        )

    def has_waiting(self, need: Need) -> bool:
        """Whether the tenant has work here that has had no answer, is at least as urgent, and that this would queue
        behind. Beside its larger requests, a step's worth of the others may wait."""
        urgent = need.priority if self.info.by_priority else 2**31
        waiting = [
            seat for seat in self.seats.get(need.tenant, ()) if seat.unread_tokens and seat.need.priority <= urgent
        ]
        peers = [seat.unread_tokens for seat in waiting if seat.need.scale <= need.scale]
        return sum(peers) >= (self.info.max_num_batched_tokens if len(peers) < len(waiting) else 1)

    def match(self, blocks: Sequence[int]) -> int:
        """How many of these it would not have to compute."""
        cached, promised = self.cached, self.promised
        return next((n for n, block in enumerate(blocks) if block not in cached and block not in promised), len(blocks))

    def hear(self, response: pb.GenerateResponse) -> None:
        self.load, self.others, self.quiet = response.load, response.others, False
        for change in response.cache_changes:
            self.cached.difference_update(change.removed)
            self.cached.update(change.added)
        if response.HasField("adapters"):
            self.take_adapters(response.adapters)
        if response.active_versions:
            self.on_versions(response.active_versions)
        self.on_change()

    def take_adapters(self, told: pb.Adapters) -> None:
        """They come both on the stream and in replies, which may overtake each other."""
        if told.version > self._adapters_version:
            self.adapters, self._adapters_version = list(told.adapters), told.version
            self.adapters_by_name = {adapter.name: adapter for adapter in self.adapters}
            self.digests = {*told.retired_digests, *(adapter.digest for adapter in told.adapters)}

    def seats_changed(self) -> None:
        self.on_change()


Worker = TypeVar("Worker", bound=Occupancy, covariant=True)


class Seat(Generic[Worker]):
    """A request's place on a worker, from the moment that it is chosen."""

    def __init__(self, worker: Worker, need: Need, blocks: Sequence[int] = ()) -> None:
        self.worker, self.need = worker, need
        self.sequences = self.unread_tokens = 0
        self.held_back = 0  # sequences that wait for the request's others to finish
        self._cached_tokens, self._promised = worker.match(blocks) * worker.info.block_size, blocks
        worker.promised.update(blocks)
        worker.seats.setdefault(need.tenant, set()).add(self)
        at_once = min(need.sequences, worker.most_at_once)
        self.resize(at_once, need.prompt_tokens * at_once // need.sequences, need.sequences - at_once)

    def resize(self, sequences: int, unread_tokens: int, held_back: int = 0) -> None:
        if unread_tokens:
            unread_tokens = max(1, unread_tokens - self._cached_tokens)
        self.worker.own_sequences += sequences - self.sequences
        self.worker.own_unread += unread_tokens - self.unread_tokens
        self.sequences, self.unread_tokens, self.held_back = sequences, unread_tokens, held_back
        self.worker.seats_changed()

    def answered(self) -> None:
        """By now the worker has said itself what it has cached."""
        promised = self.worker.promised
        for block in self._promised:
            promised[block] -= 1
            if not promised[block]:
                del promised[block]
        self._promised, self._cached_tokens = (), 0

    def close(self) -> None:
        if self in (seats := self.worker.seats.get(self.need.tenant, set())):
            seats.remove(self)
            if not seats:
                del self.worker.seats[self.need.tenant]
            self.answered()
            self.resize(0, 0)
