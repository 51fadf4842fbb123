"""The worker's settings as plain data, so that an engine can be built where only torch is installed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet.model.pooling import PoolingSpec
from tercet.runtime.speculative_config import Speculation


@dataclass(frozen=True)
class EngineConfig:
    """Apart from the first five and the last, each field is the flag of the same name."""

    folder: Path
    config: Mapping[str, Any]
    pooling: PoolingSpec | None = None
    speculation: Speculation | None = None
    draft_folder: Path | None = None
    kernels: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    num_threads: int | None = None
    enforce_eager: bool = False
    deterministic: bool = False
    load_format: str = "auto"
    trust_remote_code: bool = False
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    scheduling_policy: str = "fcfs"
    block_size: int = 32
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    enable_lora: bool = False
    max_loras: int = 4
    max_lora_rank: int = 16
    like_a_gpu: bool = False
    """Overlap steps and pad them to graph sizes even on a CPU, where neither is faster, so that both can be tested."""


class LoraWeights(NamedTuple):
    """A module, such as `layers.0.mlp.up_proj`, adds `x @ down.T @ up.T` to its output."""

    digest: str
    modules: Mapping[str, tuple[NDArray[np.float32], NDArray[np.float32]]]  # down [rank, in] and up [out, rank]


class PoolingParams(NamedTuple):
    dimensions: int = 0
    use_activation: bool | None = None
    type_ids: bytes = b""
    num_unpooled: int = 0
