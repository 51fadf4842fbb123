"""The engine's flags as plain data, so that an engine can be built where pydantic is not installed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

LOOKUP_TOKENS, DRAFT_TOKENS, HEAD_TOKENS, MAX_TOKENS = 11, 5, 3, 64
_KEYS: dict[str, set[str]] = {
    "ngram": {"num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"},
    "draft_model": {"num_speculative_tokens", "model", "revision"},
    "mtp": {"num_speculative_tokens", "model", "revision"},
    "eagle3": {"num_speculative_tokens", "model", "revision"},
    "none": set(),
}


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """Each field is the flag of the same name, and holds its default. `WorkerSettings` describes and checks them."""

    kernels: str = "auto"
    amx: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    num_threads: int | None = None
    enforce_eager: bool = False
    deterministic: bool = False
    load_format: str = "auto"
    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False
    cpu_experts: bool = False
    pipeline_parallel_size: int = 1
    pipeline_layers: str | None = None
    nnodes: int = 1
    node_rank: int = 0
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


class SpeculativeConfig(NamedTuple):
    """--speculative-config, with vLLM's keys."""

    method: str
    num_speculative_tokens: int = LOOKUP_TOKENS
    prompt_lookup_min: int = 3
    prompt_lookup_max: int = 5
    model: str = ""
    revision: str | None = None


def parse_speculative_config(config: dict[str, Any]) -> SpeculativeConfig | None:
    """None leaves it to the back end. A mistake is a ValueError."""
    if not config:
        return None
    config = {key: value for key, value in config.items() if value is not None}
    if config.get("model") in ("ngram", "[ngram]"):
        config = {"method": "ngram"} | {key: value for key, value in config.items() if key != "model"}
    method = str(config.pop("method", "draft_model" if "model" in config else ""))
    method = "mtp" if method.endswith("_mtp") else "ngram" if method in ("[ngram]", "ngram_gpu") else method
    if method not in _KEYS:
        raise ValueError(f"its method must be one of {', '.join(_KEYS)}")
    if unknown := config.keys() - _KEYS[method]:
        raise ValueError(f"the method {method} takes no {min(unknown)}")
    for key, value in config.items():
        if key in ("model", "revision"):
            if not (isinstance(value, str) and value):
                raise ValueError(f"its {key} must be text")
        elif type(value) is not int or not 1 <= value <= MAX_TOKENS:
            raise ValueError(f"its {key} must be a whole number from 1 to {MAX_TOKENS}")
    if "model" in _KEYS[method]:
        if "model" not in config and method != "mtp":
            raise ValueError(f"the method {method} needs a model")
        return SpeculativeConfig(method, DRAFT_TOKENS if method == "draft_model" else HEAD_TOKENS)._replace(**config)
    parsed = SpeculativeConfig(method, **config)
    shortest = config.get("prompt_lookup_min", min(parsed.prompt_lookup_min, parsed.prompt_lookup_max))
    if (longest := config.get("prompt_lookup_max", max(shortest, parsed.prompt_lookup_max))) < shortest:
        raise ValueError("its prompt_lookup_min is more than its prompt_lookup_max")
    return parsed._replace(prompt_lookup_min=shortest, prompt_lookup_max=longest)
