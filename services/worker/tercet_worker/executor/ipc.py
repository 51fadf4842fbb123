"""What passes between a worker's gRPC process and its engine processes, over socket pairs that only they hold."""

import pickle
from collections.abc import Sequence
from typing import NamedTuple

from tercet_worker.config import EngineConfig, LoraWeights
from tercet_worker.engine.messages import EngineStats, Request, RequestOutput
from tercet_worker.engine.scheduler import SchedulerConfig


class RankInfo(NamedTuple):
    """A rank, and the file descriptors that it inherits to reach the others. A lone rank has none."""

    rank: int = 0
    links: tuple[int, ...] = ()  # rank 0's sockets to the others, or another's to rank 0
    rendezvous: int | None = None  # a file that all ranks share


class Setup(NamedTuple):
    """With its `RankInfo`, each rank's first order."""

    options: EngineConfig
    log_level: str
    log_format: str


class Ready(NamedTuple):
    """Each rank's first message, unless that is a `StartupError` or a `Crash`."""

    config: SchedulerConfig
    hidden_size: int
    weights_fingerprint: str
    numerics_fingerprint: str
    adaptable: dict[str, tuple[int, int]]
    tile_size: int  # 0 if the model takes no images
    rows_per_tile: int


class Crash(NamedTuple):
    traceback: str


class Budget(NamedTuple):
    max_tokens: int
    opening: str
    closing: str
    closing_token_ids: list[int]


class GuideSpec(NamedTuple):
    """As in `guide.proto`."""

    grammar: str
    eos_token_ids: list[int]
    budget: Budget | None


class Start(NamedTuple):
    request: Request
    guide: GuideSpec | None = None
    adapter: str = ""  # the digest of one that earlier orders have brought


class Orders(NamedTuple):
    starts: Sequence[Start] = ()
    aborts: Sequence[int] = ()
    adapters: Sequence[tuple[str, LoraWeights | None]] = ()  # by digest; None drops one


class Step(NamedTuple):
    updates: list[RequestOutput]
    load: EngineStats
    blocks_added: list[int]  # as in `CacheChange`
    blocks_removed: list[int]


class Verdict(NamedTuple):
    """A guided request's grammar has compiled, unless there is a refusal."""

    request_id: int
    refusal: str | None


class Turn(NamedTuple):
    """From rank 0 to the others: all that it gave its engine before the step that they are now to take together."""

    orders: list[Orders]
    verdicts: list[Verdict]
    last_checksum: int  # of the step before
    roll_call: bool  # asks for a reply, since an idle step has no collective in which a frozen rank would show


def pack(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
