"""What passes between a worker's gRPC process and its engine processes, over socket pairs that only they hold."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tercet_worker.config import EngineConfig, LoraWeights, Network
from tercet_worker.engine.messages import EngineStats, LoadRequest, Request, RequestOutput
from tercet_worker.kv_cache.spec import BlockLayout, BlockName
from tercet_worker.structured_output.base import GuideSpec

if TYPE_CHECKING:  # it imports numpy, which would delay the engine's start
    from tercet_worker.engine.scheduler import SchedulerConfig


class RankInfo(NamedTuple):
    """A rank, and the file descriptors that it inherits to reach the others. A lone rank has none."""

    rank: int = 0
    peer_fds: tuple[int, ...] = ()  # within the first stage: rank 0's sockets to the others, or another's to rank 0
    rendezvous_fd: int | None = None  # a file that all ranks share, or rank 0's listening socket on the `network`
    network: Network | None = None


class EngineInit(NamedTuple):
    """With its `RankInfo`, the first message to each rank."""

    config: EngineConfig
    log_level: str
    log_format: str
    memory_fd: int | None = None  # of the shared memory through which blocks leave and enter the cache
    offers_blocks: bool = False  # there is a tier to keep them


class EngineReady(NamedTuple):
    """The first message from each rank of the first stage, unless that is a `StartupError` or an `EngineCrash`."""

    config: "SchedulerConfig"
    hidden_size: int
    weights_fingerprint: str
    numerics_fingerprint: str
    lora_shapes: dict[str, tuple[int, int]]  # of the modules that adapters may add to
    media_kinds: tuple[str, ...]  # that it has encoders for
    block_layout: BlockLayout | None = None  # if it has a `memory_fd`, and a cache to copy


class StageReady(NamedTuple):
    """The same, from a rank of a later stage."""


class EngineCrash(NamedTuple):
    traceback: str


class NewRequest(NamedTuple):
    request: Request
    guide: GuideSpec | None = None
    adapter: str = ""  # the digest of one that an earlier input has brought


class BlockCopy(NamedTuple):
    """Each rank of the first stage answers with a `BlocksCopied`."""

    id: int
    blocks: list[tuple[BlockName, int]]  # each with its offset in the shared memory
    load_id: int = 0  # that they are for. With none, they are copied out of the cache


class BlocksCopied(NamedTuple):
    id: int
    copied: list[bool]


class EngineInput(NamedTuple):
    new_requests: Sequence[NewRequest] = ()
    aborts: Sequence[int] = ()
    adapters: Sequence[tuple[str, LoraWeights | None]] = ()  # by digest; None drops one
    copies: Sequence[BlockCopy] = ()
    ended_loads: Sequence[tuple[int, int | None]] = ()  # as for `Loads.end`


class EngineOutput(NamedTuple):
    """From rank 0, after every step."""

    outputs: list[RequestOutput]
    stats: EngineStats
    blocks_added: list[int]  # as in `CacheChange`
    blocks_removed: list[int]
    offers: Sequence[BlockName] = ()
    loads: Sequence[LoadRequest] = ()
    dropped_loads: Sequence[int] = ()
    num_rows: int = 0  # that the step computed
    step_s: float = 0.0


class StepBroadcast(NamedTuple):
    """From rank 0 to the others: all that it gave its engine before the step that they are now to take together."""

    inputs: list[EngineInput]
    compiled: dict[int, str | None]  # the requests whose guides are done, each with its error if it has one
    last_checksum: int  # of the step before
    ping: bool  # asks for a reply, since an idle step has no collective in which a frozen rank would show
    now: float
