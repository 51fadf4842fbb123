"""Builds an engine from a model's folder."""

import logging
import time
from dataclasses import replace
from typing import NamedTuple

import torch

from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.engine.engine import Engine
from tercet_worker.loading import backends, fingerprints, sizing, speculation
from tercet_worker.loading.checkpoint import StoredWeights
from tercet_worker.loading.model import LoadedModel, load_model, open_checkpoint
from tercet_worker.models import registry
from tercet_worker.models.base import CausalModel, Model
from tercet_worker.quantization.registry import ROUNDINGS, check_flag

_log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    engine: Engine
    weights_fingerprint: str
    numerics_fingerprint: str
    adaptable: dict[str, tuple[int, int]]  # the shapes of the modules that adapters may add to


def load(config: EngineConfig, group: ParallelGroup = SINGLE_RANK) -> Loaded:
    started, native = time.monotonic(), registry.is_native(config.model)
    if not native:
        _refuse_native_flags(config)
    checkpoint = open_checkpoint(config)
    config = replace(config, quantization=_held_format(config, checkpoint, native=native))
    kernels = backends.choose(config, checkpoint.dtype if checkpoint else torch.bfloat16, group)
    dtype = kernels.dtype if native else kernels.activation_dtype
    weight_bytes = sizing.check_fit(config, checkpoint, dtype, kernels.device, group)
    try:
        target = load_model(config, checkpoint, kernels, group)
        adaptable = _make_adapter_slots(config, target.model)
        weight_bytes = sizing.loaded_bytes(target, dtype, group)
        if draft := speculation.load_draft(config, kernels):
            weight_bytes += sizing.loaded_bytes(draft, dtype, SINGLE_RANK)
        engine = _build_engine(config, target, draft, weight_bytes, group)
    except torch.OutOfMemoryError:
        raise sizing.too_big(weight_bytes) from None

    limits = engine.scheduler.config
    _log.info(
        "Loaded %.0f MB of %s weights in %.1f s: %s kernels (%s), a context of %d tokens and a cache of %d",
        *(weight_bytes / 1e6, config.quantization or str(dtype).removeprefix("torch."), time.monotonic() - started),
        *(kernels.name, kernels.hardware, limits.context_len, limits.num_blocks * limits.block_size),
    )
    numerics = fingerprints.of_numerics(kernels, dtype, group.size, native=native)
    return Loaded(engine, fingerprints.of_weights(target, config.quantization, native=native), numerics, adaptable)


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


def _build_engine(
    config: EngineConfig, target: LoadedModel, draft: LoadedModel | None, weight_bytes: int, group: ParallelGroup
) -> Engine:
    kernels = target.model.kernels
    limits = sizing.scheduler_config(config, target.model, draft.model if draft else None, weight_bytes, group)
    # The reference kernels read the device at every layer, so there is nothing to overlap or to capture.
    on_a_gpu = config.like_a_gpu or (kernels.name == "triton" and kernels.device.type == "cuda")
    overlap = on_a_gpu and not config.model.pooling
    return Engine(
        target.model,
        limits,
        enforce_eager=config.enforce_eager,
        async_scheduling=overlap,
        isolate_failures=group.size == 1,  # ranks that each looked for the failing sequence could come to disagree
        speculation=speculation.make_planner(config, target, draft, limits, overlap),
    )
