"""How large a step and the cache may be."""

import gc
import logging
from dataclasses import replace

import torch

from tercet.runtime import resources
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.models.base import CausalModel, PoolingModel

_log = logging.getLogger(__name__)
_CPU_CACHE_BYTES = 4 << 30
_CPU_PREFILL_TOKENS_WITH_DECODES = 96
"""Enough rows to keep a CPU's arithmetic busy, and few enough that a stream hardly stalls."""
_GRAPH_BYTES, _REFERENCE_ATTENTION_BYTES = 512 << 20, 4 << 30
_TOO_BIG = "raise --gpu-memory-utilization or --tensor-parallel-size, or choose a smaller model"


def allowed_bytes(options: EngineConfig, device: torch.device, shard: ParallelGroup) -> int:
    """Of this rank's device."""
    total = resources.memory_bytes() // shard.size if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]
    return int(options.gpu_memory_utilization * total)


def too_big(weight_bytes: int) -> StartupError:
    return StartupError(f"The weights need {weight_bytes / 1e9:.1f} GB, more than a device has free; {_TOO_BIG}.")


def scheduler_config(
    options: EngineConfig,
    model: CausalModel | PoolingModel,
    context_len: int,
    weight_bytes: int,
    shard: ParallelGroup,
    draft: CausalModel | None = None,
) -> SchedulerConfig:
    device, block_size = model.kernels.device, options.block_size
    whole = isinstance(model, PoolingModel) and model.whole_prompts
    chunked = options.enable_chunked_prefill and not whole
    by_default = options.max_num_batched_tokens is None
    least = 1 if chunked else context_len
    budget = options.max_num_batched_tokens or max(512 if device.type == "cpu" else 8192, least)
    if budget < least:
        raise StartupError(
            f"A step must hold a whole prompt, so --max-num-batched-tokens must be at least {context_len}; raise it."
        )
    config = SchedulerConfig(
        context_len=context_len,
        num_blocks=-(-context_len // block_size),
        block_size=block_size,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=budget,
        chunked_prefill=chunked,
        prefix_caching=options.enable_prefix_caching and not whole,
        by_priority=options.scheduling_policy == "priority",
        max_tiles=1 if device.type == "cpu" else 16,
        max_loras=options.max_loras if options.enable_lora else 0,
        max_prefill_tokens_with_decodes=_CPU_PREFILL_TOKENS_WITH_DECODES
        if device.type == "cpu" and chunked and by_default
        else 0,
        short_rotary_len=len(model.short_rotary),
    )

    block_bytes = sum(one.cache_shape(block_size).block_bytes(one.kernels.cache_dtype) for one in (model, draft) if one)
    size_given = bool(options.num_gpu_blocks_override or options.kv_cache_memory_bytes)
    spare = allowed_bytes(options, device, shard) - weight_bytes
    if size_given:
        num_blocks = options.num_gpu_blocks_override or (options.kv_cache_memory_bytes or 0) // block_bytes
    elif whole:  # nothing outlives its step
        num_blocks = min(budget // block_size + min(options.max_num_seqs, budget), spare // 2 // block_bytes)
    elif device.type == "cpu":  # a CPU's memory is shared with everything else on the machine
        num_blocks = min(spare // 2, _CPU_CACHE_BYTES // shard.size) // block_bytes
    else:
        num_blocks = _spare_after_a_step(options, model, draft, config, shard) // block_bytes - 1  # one is for padding
    if num_blocks * block_bytes > spare:
        raise StartupError(
            f"A cache of {num_blocks * block_bytes / 1e9:.1f} GB does not fit beside the weights; lower it."
        )
    num_blocks = max(0, shard.all_reduce_min(num_blocks, device))

    if (capacity := num_blocks * block_size) < context_len:
        if options.model.max_model_len_given or capacity < 2:
            advice = "raise it" if size_given else _TOO_BIG
            raise StartupError(
                f"The cache holds {capacity} tokens, less than one context of {context_len}; "
                f"lower --max-model-len, or {advice}."
            )
        _log.warning("The cache holds only %d tokens, so the context is cut to that", capacity)
    return replace(config, num_blocks=num_blocks, context_len=min(context_len, capacity))


def _spare_after_a_step(
    options: EngineConfig,
    model: CausalModel | PoolingModel,
    draft: CausalModel | None,
    config: SchedulerConfig,
    shard: ParallelGroup,
) -> int:
    """Run the largest steps on a cache just large enough for them, and see how much memory they took."""
    device, length = model.kernels.device, min(config.context_len, config.max_num_batched_tokens)
    small = replace(config, context_len=length, num_blocks=-(-length // config.block_size))
    step_bytes = _profiled_bytes(model, small) + (_profiled_bytes(draft, replace(small, max_loras=0)) if draft else 0)
    if model.kernels.name == "reference":  # a long context takes more than these prompts did
        step_bytes += _REFERENCE_ATTENTION_BYTES
    if not options.enforce_eager:  # adapters and a draft model each have graphs of their own
        step_bytes += _GRAPH_BYTES * (1 + bool(config.max_loras) + bool(draft))
    gc.collect()
    torch.cuda.empty_cache()
    left = allowed_bytes(options, device, shard) - torch.cuda.memory_reserved(device)
    return min(left, torch.cuda.mem_get_info(device)[0]) - step_bytes


def _profiled_bytes(model: CausalModel | PoolingModel, config: SchedulerConfig) -> int:
    """The most that a step takes, and a quarter more for what the allocator loses between blocks."""
    engine, device = Engine(model, config, enforce_eager=True), model.kernels.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    engine.profile_run()
    return (torch.cuda.max_memory_allocated(device) - before) * 5 // 4
