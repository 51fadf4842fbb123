"""The engine's flags as plain data, so that an engine can be built where pydantic is not installed."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """Each field is the flag of the same name, and holds its default. `WorkerSettings` describes and checks them."""

    kernels: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    num_threads: int | None = None
    enforce_eager: bool = False
    deterministic: bool = False
    load_format: str = "auto"
    tensor_parallel_size: int = 1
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
