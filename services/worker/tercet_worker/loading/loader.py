"""Builds an engine from a model's folder."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

import torch

from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.model_runner import ModelRunner, allocate_caches
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.kernels.base import Cache
from tercet_worker.kv_cache.copier import BlockCopier
from tercet_worker.loading import backends, cpu_experts, draft_head, fingerprints, pipeline, sizing, speculation
from tercet_worker.loading.checkpoint import StoredWeights
from tercet_worker.loading.model import LoadedModel, load_model, open_checkpoint
from tercet_worker.models import registry
from tercet_worker.models.base import CausalModel, Model, PoolingModel
from tercet_worker.models.multimodal import inputs
from tercet_worker.models.pipeline_stage import PipelineStage
from tercet_worker.quantization.registry import ROUNDINGS, check_flag

_log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    engine: Engine
    weights_fingerprint: str
    numerics_fingerprint: str
    adaptable: dict[str, tuple[int, int]]  # the shapes of the modules that adapters may add to
    copier: BlockCopier | None


class _Weights(NamedTuple):
    """All that this rank holds."""

    target: LoadedModel
    draft: LoadedModel | None
    head: draft_head.LoadedHead | None
    adaptable: dict[str, tuple[int, int]]
    quantization: str | None
    dtype: torch.dtype
    nbytes: int
    numerics_fingerprint: str

    @property
    def model(self) -> CausalModel | PoolingModel:
        """What the engine runs."""
        return (self.head or self.target).model


def load(config: EngineConfig, group: ParallelGroup = SINGLE_RANK, memory_fd: int | None = None) -> Loaded:
    """For a whole model, or the first stage of a pipeline. Blocks can leave and enter the cache through `memory_fd`."""
    config = speculation.with_method(config)
    started, weights = time.monotonic(), _load_weights(config, group)
    with _reporting_no_room(weights.nbytes):
        engine = _build_engine(config, weights, limits := _choose_limits(config, weights, group), group)
    _log_loaded(weights, limits, started)
    fingerprint = fingerprints.of_weights(weights.target, weights.quantization, native=registry.is_native(config.model))
    runner = engine.runner
    copier = _copier(config, engine.model, runner.caches, memory_fd, group) if isinstance(runner, ModelRunner) else None
    return Loaded(engine, fingerprint, weights.numerics_fingerprint, weights.adaptable, copier)


def load_later_stage(
    config: EngineConfig, group: ParallelGroup, memory_fd: int | None = None
) -> Callable[[], NoReturn]:
    """Returns its loop."""
    started, weights = time.monotonic(), _load_weights(config, group)
    model = weights.target.model
    assert isinstance(model, PipelineStage)
    with _reporting_no_room(weights.nbytes), torch.inference_mode():
        limits = _choose_limits(config, weights, group)
        cache = allocate_caches(model, limits)
    _log_loaded(weights, limits, started)
    return partial(model.follow, cache, _copier(config, model, cache, memory_fd, group))


def _copier(
    config: EngineConfig, model: Model, caches: list[Cache], memory_fd: int | None, group: ParallelGroup
) -> BlockCopier | None:
    if memory_fd is None:
        return None
    copier = BlockCopier(model.kernels, model.cache_specs, caches, memory_fd, group.ring, group.stage.index)
    copier.defers |= config.like_a_gpu
    if copier.defers and not copier.survives_a_round_trip():
        raise StartupError("Blocks change on their way to main memory; set --kv-transfer off, with no tiers or --role.")
    return copier


def _load_weights(config: EngineConfig, group: ParallelGroup) -> _Weights:
    if not (native := registry.is_native(config.model)):
        _refuse_native_flags(config)
    if group.ring:
        pipeline.check_model(config, native=native)
    checkpoint = open_checkpoint(config)
    head_source = draft_head.open_head(config, checkpoint)
    config = replace(config, quantization=_held_format(config, checkpoint, native=native))
    kernels = backends.choose(config, checkpoint.dtype if checkpoint else torch.bfloat16, group)
    dtype = kernels.dtype if native else kernels.activation_dtype
    on_device = cpu_experts.attach(config, checkpoint, kernels, group) if config.cpu_experts else checkpoint
    estimate = sizing.check_fit(config, on_device, dtype, kernels.device, group)
    kernels.expect_weights(estimate if native and not group.ring else 0)  # a stage may hold less than its share
    with _reporting_no_room(estimate):
        target = load_model(config, checkpoint, kernels, group)
        head = draft_head.load_head(config, head_source, target, group) if head_source else None
        if config.cpu_experts:
            cpu_experts.report(kernels, group)
        adaptable = _make_adapter_slots(config, target.model)
        nbytes = sizing.loaded_bytes(head.added_to(target) if head else target, dtype, group)
        if draft := speculation.load_draft(config, kernels):
            nbytes += sizing.loaded_bytes(draft, dtype, SINGLE_RANK)
    whole_experts = config.enable_expert_parallel and group.size > 1
    all_native = native and (config.model.transcribes or not inputs.uses_transformers(config.model.media))
    numerics = fingerprints.of_numerics(kernels, dtype, group.size, native=all_native, whole_experts=whole_experts)
    if group.ring:
        numerics = fingerprints.of_stages(group.ring.gather(numerics), config.pipeline_layers)
    return _Weights(target, draft, head, adaptable, config.quantization, dtype, nbytes, numerics)


@contextlib.contextmanager
def _reporting_no_room(weight_bytes: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise sizing.too_big(weight_bytes) from None


def _log_loaded(weights: _Weights, limits: SchedulerConfig, started: float) -> None:
    model, held = weights.target.model, weights.quantization or str(weights.dtype).removeprefix("torch.")
    _log.info(
        "Loaded %.0f MB of %s weights%s in %.1f s: %s kernels (%s), a context of %d tokens and a cache of %d",
        *(weights.nbytes / 1e6, held, f" for stage {model.stage.index}" if model.stage.count > 1 else ""),
        *(time.monotonic() - started, model.kernels.name, model.kernels.hardware),
        *(limits.context_len, limits.num_blocks * limits.block_size),
    )


def _held_format(config: EngineConfig, checkpoint: StoredWeights | None, *, native: bool) -> str | None:
    """What the weights will be quantized in, whether or not the flag names it. None if they will be plain."""
    if not checkpoint and config.quantization not in ROUNDINGS and config.model.hf_config.get("quantization_config"):
        _log.warning("--load-format dummy makes 16-bit weights for this quantized model; -q int8 or int4 rounds them")
        return None
    stored, quantized = (checkpoint.quantization, bool(checkpoint.num_quantized)) if checkpoint else (None, False)
    check_flag(config.quantization, stored, quantized=quantized)
    if config.quantization in ROUNDINGS:
        return config.quantization
    return stored if quantized and native else None


def _refuse_native_flags(config: EngineConfig) -> None:
    for flag, is_set in (
        ("--deterministic", config.deterministic),
        ("--cpu-experts", config.cpu_experts),
        ("--load-format dummy", config.load_format == "dummy"),
        (f"--quantization {config.quantization}", config.quantization in ROUNDINGS),
    ):
        if is_set:
            raise StartupError(f"{flag} needs one of the native architectures; drop it.")


def _make_adapter_slots(config: EngineConfig, model: Model) -> dict[str, tuple[int, int]]:
    if not config.enable_lora:
        return {}
    if isinstance(model, CausalModel) and (shapes := model.make_adapter_slots(config.max_loras, config.max_lora_rank)):
        return shapes
    raise StartupError("LoRA needs one of the native architectures, served for generation; drop its flags.")


def _choose_limits(config: EngineConfig, weights: _Weights, group: ParallelGroup) -> SchedulerConfig:
    model, draft = weights.model, weights.draft.model if weights.draft else None
    limits = sizing.scheduler_config(config, model, draft, weights.nbytes, group)
    if isinstance(model, PipelineStage):
        model.connect(limits.max_rows, record=not config.enforce_eager)
    return limits


def _build_engine(config: EngineConfig, weights: _Weights, limits: SchedulerConfig, group: ParallelGroup) -> Engine:
    kernels = weights.model.kernels
    # The reference kernels read the device at every layer, so there is nothing to overlap or to capture.
    on_a_gpu = config.like_a_gpu or (kernels.name == "triton" and kernels.device.type == "cuda")
    overlap = on_a_gpu and not config.model.pooling
    engine = Engine(
        weights.model,
        limits,
        enforce_eager=config.enforce_eager,
        async_scheduling=overlap,
        isolate_failures=group.world_size == 1,  # other ranks would be left in the middle of the failed step
    )
    engine.speculation = speculation.make_planner(
        config, engine, weights.target, weights.draft or weights.head, overlap
    )
    return engine
