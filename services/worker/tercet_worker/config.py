"""The worker's settings as plain data, so that an engine can be built where only torch is installed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tercet.model.config import ModelConfig
from tercet.runtime.engine_args import EngineArgs, SpeculativeConfig

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Placement(NamedTuple):
    """Where a rank runs."""

    cpus: tuple[int, ...]
    num_threads: int
    memory_nodes: tuple[int, ...] = ()  # that its pages are interleaved over; with none, each lies where it is touched


@dataclass(frozen=True)
class EngineConfig(EngineArgs):
    model: ModelConfig
    speculation: SpeculativeConfig | None = None
    draft_folder: Path | None = None
    placements: tuple[Placement, ...] = ()  # of the `local_ranks`, if they are bound
    like_a_gpu: bool = False
    """Overlap steps and pad them to graph sizes even on a CPU, where neither is faster, so that both can be tested."""

    @property
    def local_ranks(self) -> range:
        """Those on this machine. Ranks are numbered stage after stage."""
        count = self.tensor_parallel_size * self.pipeline_parallel_size // self.nnodes
        return range(self.node_rank * count, (self.node_rank + 1) * count)


class Network(NamedTuple):
    """Where the ranks of several machines meet, and this machine's interface towards the others."""

    host: str
    port: int
    interface: str


class LoraWeights(NamedTuple):
    """A module, such as `layers.0.mlp.up_proj`, adds `x @ down.T @ up.T` to its output."""

    digest: str
    modules: Mapping[str, "tuple[NDArray[np.float32], NDArray[np.float32]]"]  # down [rank, in] and up [out, rank]
    text_only: bool = False  # it also changes an encoder, which is left as it is


class PoolingParams(NamedTuple):
    dimensions: int = 0
    use_activation: bool | None = None
    type_ids: bytes = b""
    num_unpooled: int = 0
