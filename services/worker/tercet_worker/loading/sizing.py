"""How much memory the weights take, and how large a step and the cache may be."""

import gc
import logging
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

import torch

from tercet.runtime import resources
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.engine.encoder_cache import MAX_CACHED_BYTES
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.kernels.base import Matrix
from tercet_worker.kv_cache.plan import CachePlan, plan_cache
from tercet_worker.layers.expert_weights import is_routed_expert
from tercet_worker.loading.checkpoint import StoredWeights
from tercet_worker.loading.model import LoadedModel
from tercet_worker.models.base import CausalModel, PoolingModel
from tercet_worker.models.draft_heads.base import DecoderWithHead
from tercet_worker.models.media import MediaInputs

_Model = CausalModel | PoolingModel
_log = logging.getLogger(__name__)
CPU_CACHE_BYTES = 4 << 30
_CPU_PREFILL_TOKENS_WITH_DECODES = 96
"""Enough rows to keep a CPU's arithmetic busy, and few enough that a stream hardly stalls."""
_CPU_ENCODER_BUDGET, _GPU_ENCODER_BUDGET = 1 << 14, 1 << 19
"""In rows times layers. The first is a little more than one of SmolVLM's tiles."""
_GRAPH_BYTES, _REFERENCE_ATTENTION_BYTES = 512 << 20, 4 << 30
_ROUNDED_BITS: dict[str | None, int] = {"int8": 8, "int4": 4}
_TOO_BIG = (
    "raise --gpu-memory-utilization, --tensor-parallel-size or --pipeline-parallel-size, or choose a smaller model"
)


def allowed_bytes(config: EngineConfig, device: torch.device, group: ParallelGroup) -> int:
    """Of this rank's device."""
    total = resources.memory_bytes() // group.local_size if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]
    return int(config.gpu_memory_utilization * total)


def too_big(weight_bytes: int, advice: str = _TOO_BIG) -> StartupError:
    return StartupError(f"The weights need {weight_bytes / 1e9:.1f} GB, more than a device has free; {advice}.")


def check_fit(
    config: EngineConfig,
    checkpoint: StoredWeights | None,
    dtype: torch.dtype,
    device: torch.device,
    group: ParallelGroup,
) -> int:
    """Before any weight is read. Returns the fewest bytes that this rank can need."""
    if not checkpoint:
        return 0
    if bits := _ROUNDED_BITS.get(config.quantization):
        total = checkpoint.num_values * bits // 8
    elif config.quantization:
        total = checkpoint.quantized_bytes + (checkpoint.num_values - checkpoint.num_quantized) * dtype.itemsize
    else:
        total = checkpoint.num_values * dtype.itemsize
    if (estimate := int(total * group.stage.share) // group.size) >= allowed_bytes(config, device, group):
        can_move = device.type == "cuda" and not config.cpu_experts and any(map(is_routed_expert, checkpoint.names))
        raise too_big(estimate, f"add --cpu-experts, {_TOO_BIG}" if can_move else _TOO_BIG)
    return estimate


def loaded_bytes(loaded: LoadedModel, dtype: torch.dtype, group: ParallelGroup) -> int:
    """Of this rank. Quantized weights differ in size, so then what the back end holds is counted."""
    if not loaded.quantized:
        return loaded.num_values * dtype.itemsize // group.size
    parts = (part for module in loaded.model.modules() for part in _weights_in(list(vars(module).values())))
    return sum({id(part): part.nbytes for part in parts}.values())


def _weights_in(value: object) -> Iterator[torch.Tensor | Matrix]:
    if isinstance(value, torch.Tensor | Matrix):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _weights_in(part)


def scheduler_config(
    config: EngineConfig, model: _Model, draft: _Model | None, weight_bytes: int, group: ParallelGroup
) -> SchedulerConfig:
    device, block_size, context_len = model.kernels.device, config.block_size, config.model.max_model_len
    whole = isinstance(model, PoolingModel) and model.whole_prompts
    chunked = config.enable_chunked_prefill and not whole
    caps_prefill = device.type == "cpu" and chunked and config.max_num_batched_tokens is None
    min_budget = 1 if chunked else context_len
    usual_budget = 512 if device.type == "cpu" else 1024 if config.cpu_experts else 8192
    budget = config.max_num_batched_tokens or max(usual_budget, min_budget)
    if budget < min_budget:
        raise StartupError(
            f"A step must hold a whole prompt, so --max-num-batched-tokens must be at least {context_len}; raise it."
        )
    plan, media = _plan(model, block_size, context_len, chunked=chunked), _media(model)
    limits = SchedulerConfig(
        context_len=context_len,
        num_pages=plan.pages_for(context_len),
        block_size=block_size,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=budget,
        chunked_prefill=chunked,
        prefix_caching=config.enable_prefix_caching and not whole,
        by_priority=config.scheduling_policy == "priority",
        encoder_budget=_CPU_ENCODER_BUDGET if device.type == "cpu" else _GPU_ENCODER_BUDGET,
        whole_kinds=media.whole_kinds if media else (),
        max_whole_rows=_max_whole_rows(model, context_len) if chunked else 0,
        max_loras=config.max_loras if config.enable_lora else 0,
        max_prefill_tokens_with_decodes=_CPU_PREFILL_TOKENS_WITH_DECODES if caps_prefill else 0,
        short_rotary_len=len(model.short_rotary),
        cache_groups=plan.groups,
    )
    return _with_cache(config, model, draft, limits, allowed_bytes(config, device, group) - weight_bytes, group)


def draft_config(draft: _Model, limits: SchedulerConfig) -> SchedulerConfig:
    """Its cache holds as many contexts as that of the model which it serves."""
    plan = _plan(draft, limits.block_size, limits.context_len, chunked=limits.chunked_prefill)
    own, target = (one.pages_for(limits.context_len) for one in (plan, limits.cache_plan))
    num_pages = -(-limits.num_pages * own // target)
    return replace(limits, num_pages=num_pages, cache_groups=plan.groups, max_loras=0, max_whole_rows=0)


def _plan(model: _Model, block_size: int, context_len: int, *, chunked: bool) -> CachePlan:
    itemsize = model.kernels.cache_dtype.itemsize
    plan = plan_cache(model.stage_specs, block_size, itemsize, context_len, whole_prompts=not chunked)
    return replace(plan, max_whole_rows=_max_whole_rows(model, context_len) if chunked else 0)


def _media(model: _Model) -> MediaInputs | None:
    return model.media if isinstance(model, CausalModel) else None


def _max_whole_rows(model: _Model, context_len: int) -> int:
    return min(media.max_whole_rows, context_len) if (media := _media(model)) else 0


def _page_bytes(model: _Model, plan: CachePlan) -> int:
    return plan.page_bytes(model.cache_specs, model.kernels.cache_dtype.itemsize)


def _with_cache(
    config: EngineConfig, model: _Model, draft: _Model | None, limits: SchedulerConfig, spare: int, group: ParallelGroup
) -> SchedulerConfig:
    """`spare` is the bytes that the weights leave. The context is cut if it was not asked for and does not fit."""
    device, plan, page_bytes = model.kernels.device, limits.cache_plan, _page_bytes(model, limits.cache_plan)

    def with_pages(num_pages: int) -> SchedulerConfig | None:
        context_len = plan.longest(num_pages, limits.context_len)
        return replace(limits, num_pages=num_pages, context_len=context_len) if context_len else None

    def cache_bytes(num_pages: int) -> int:
        own = draft_config(draft, sized) if draft and (sized := with_pages(num_pages)) else None
        return num_pages * page_bytes + (own.num_pages * _page_bytes(draft, own.cache_plan) if draft and own else 0)

    def pages_in(num_bytes: int) -> int:
        return bisect_right(range(1, num_bytes // page_bytes + 1), num_bytes, key=cache_bytes)

    if config.num_gpu_blocks_override:
        num_pages = plan.pages_holding(config.num_gpu_blocks_override, config.num_gpu_blocks_override)
    elif config.kv_cache_memory_bytes:
        num_pages = pages_in(config.kv_cache_memory_bytes)
    elif isinstance(model, PoolingModel) and model.whole_prompts:  # nothing outlives its step
        num_blocks = limits.max_num_batched_tokens // limits.block_size + limits.max_running
        num_pages = min(plan.pages_holding(num_blocks, limits.max_running + 1), pages_in(spare // 2))
    elif device.type == "cpu":  # a CPU's memory is shared with everything else on the machine
        num_pages = pages_in(min(spare // 2, CPU_CACHE_BYTES // group.local_size))
    else:
        padding = page_bytes + (_page_bytes(draft, draft_config(draft, limits).cache_plan) if draft else 0)
        num_pages = pages_in(_spare_after_a_step(config, model, draft, limits, group) - padding)
    if (num_bytes := cache_bytes(num_pages)) > max(0, spare):
        raise StartupError(f"A cache of {num_bytes / 1e9:.1f} GB does not fit beside the weights; lower it.")

    sized = with_pages(group.all_reduce_min(num_pages, device))
    if (capacity := sized.context_len if sized else 0) < limits.context_len:
        if config.model.max_model_len_given or capacity < 2:
            advice = "raise it" if config.num_gpu_blocks_override or config.kv_cache_memory_bytes else _TOO_BIG
            raise StartupError(
                f"The cache holds {capacity} tokens, less than one context of {limits.context_len}; "
                f"lower --max-model-len, or {advice}."
            )
        _log.warning("The cache holds only %d tokens, so the context is cut to that", capacity)
    assert sized
    return sized


def _spare_after_a_step(
    config: EngineConfig, model: _Model, draft: _Model | None, limits: SchedulerConfig, group: ParallelGroup
) -> int:
    """Run the largest steps on a cache just large enough for them, and see how much memory they took."""
    device, length = model.kernels.device, min(limits.context_len, limits.max_rows)
    small = replace(limits, context_len=length, num_pages=limits.cache_plan.pages_for(length))
    step_bytes = _profiled_bytes(model, small, limits.context_len) + (MAX_CACHED_BYTES if _media(model) else 0)
    if draft:
        step_bytes += _profiled_bytes(draft, draft_config(draft, small), limits.context_len)
    if model.kernels.name == "reference":  # a long context takes more than these prompts did
        step_bytes += _REFERENCE_ATTENTION_BYTES
    if not config.enforce_eager:  # adapters and a draft model or head each have graphs of their own
        step_bytes += _GRAPH_BYTES * (1 + bool(limits.max_loras) + bool(draft or isinstance(model, DecoderWithHead)))
    gc.collect()
    torch.cuda.empty_cache()
    left = allowed_bytes(config, device, group) - torch.cuda.memory_reserved(device)
    return min(left, torch.cuda.mem_get_info(device)[0]) - step_bytes


def _profiled_bytes(model: _Model, limits: SchedulerConfig, context_len: int) -> int:
    """The most that a step takes, and a quarter more for what the allocator loses between blocks."""
    engine, device = Engine(model, limits, enforce_eager=True), model.kernels.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    engine.profile_run(context_len)
    return (torch.cuda.max_memory_allocated(device) - before) * 5 // 4
