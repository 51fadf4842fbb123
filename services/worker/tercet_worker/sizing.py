"""How large a step and the cache may be."""

import gc
import logging
from dataclasses import replace

import torch

from tercet import resources
from tercet.errors import StartupError
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.messages import Pooling, Request, Sampling
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.models.base import CausalModel, PoolingModel
from tercet_worker.models.shard import Shard
from tercet_worker.options import EngineOptions

_log = logging.getLogger(__name__)
_CPU_CACHE_BYTES = 4 << 30
_CPU_TOKENS_BESIDE_STREAMS = 96
"""Enough rows to keep a CPU's arithmetic busy, and few enough that a stream hardly stalls."""
_GRAPH_BYTES, _REFERENCE_ATTENTION_BYTES = 512 << 20, 4 << 30
_TOO_BIG = "raise --gpu-memory-utilization or --tensor-parallel-size, or choose a smaller model"


def allowed_bytes(options: EngineOptions, device: torch.device, shard: Shard) -> int:
    """Of this rank's device."""
    total = resources.memory_bytes() // shard.size if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]
    return int(options.gpu_memory_utilization * total)


def too_big(weight_bytes: int) -> StartupError:
    return StartupError(f"The weights need {weight_bytes / 1e9:.1f} GB, more than a device has free; {_TOO_BIG}.")


def scheduler_config(
    options: EngineOptions,
    model: CausalModel | PoolingModel,
    context_len: int,
    weight_bytes: int,
    shard: Shard,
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
        max_adapters=options.max_loras if options.enable_lora else 0,
        tokens_beside_streams=_CPU_TOKENS_BESIDE_STREAMS if device.type == "cpu" and chunked and by_default else 0,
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
        num_blocks = _spare_after_a_step(options, model, config, shard) // block_bytes
    if num_blocks * block_bytes > spare:
        raise StartupError(
            f"A cache of {num_blocks * block_bytes / 1e9:.1f} GB does not fit beside the weights; lower it."
        )
    num_blocks = max(0, shard.least(num_blocks, device))

    if (capacity := num_blocks * block_size) < context_len:
        if options.max_model_len or capacity < 2:
            advice = "raise it" if size_given else _TOO_BIG
            raise StartupError(
                f"The cache holds {capacity} tokens, less than one context of {context_len}; "
                f"lower --max-model-len, or {advice}."
            )
        _log.warning("The cache holds only %d tokens, so the context is cut to that", capacity)
    return replace(config, num_blocks=num_blocks, context_len=min(context_len, capacity))


def _spare_after_a_step(
    options: EngineOptions, model: CausalModel | PoolingModel, config: SchedulerConfig, shard: Shard
) -> int:
    """Run the largest step on a cache just large enough for it, and see how much memory it took."""
    device = model.kernels.device
    count = min(config.max_num_seqs, config.max_num_batched_tokens)
    length = min(config.max_num_batched_tokens // count, config.context_len - 1)
    blocks = max(count * -(-length // config.block_size), length // config.block_size + 1)
    small = replace(config, num_blocks=blocks, context_len=length + 1, prefix_caching=False, chunked_prefill=True)
    engine = Engine(model, small, eager=True, isolate_failures=False)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    for number in range(count):
        request = Request(number, [0] * length, Sampling(1, temperature=1.0, top_p=0.9, logprobs=1))
        engine.add(replace(request, sampling=Sampling(0), pooling=Pooling()) if options.pooling else request)
    engine.step()
    # A quarter more, for what the allocator loses between blocks.
    step_bytes = (torch.cuda.max_memory_allocated(device) - before) * 5 // 4
    if model.kernels.name == "reference":  # a long context takes more than these short prompts did
        step_bytes += _REFERENCE_ATTENTION_BYTES
    del engine
    gc.collect()
    torch.cuda.empty_cache()
    left = allowed_bytes(options, device, shard) - torch.cuda.memory_reserved(device)
    return min(left, torch.cuda.mem_get_info(device)[0]) - step_bytes - (0 if options.enforce_eager else _GRAPH_BYTES)
