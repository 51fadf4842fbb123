"""Builds an engine from a model's folder."""

import logging
import time
from typing import NamedTuple, cast

import torch
from tqdm import tqdm

from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.engine.engine import Engine
from tercet_worker.kernels.base import Kernels
from tercet_worker.loading import backends, fingerprints, sizing, speculation
from tercet_worker.models import pooling_registry, registry
from tercet_worker.models.base import CausalModel, Model, PoolingModel
from tercet_worker.models.dummy import DummyWeights
from tercet_worker.models.weights import Weights
from tercet_worker.quantization import int8

_log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    engine: Engine
    weights_fingerprint: str
    numerics_fingerprint: str
    adaptable: dict[str, tuple[int, int]]  # the shapes of the modules that adapters may add to


def load(options: EngineConfig, shard: ParallelGroup = SINGLE_RANK) -> Loaded:
    config, started, native = options.model.hf_config, time.monotonic(), backends.is_native(options)
    for flag, given in (
        ("--deterministic", options.deterministic),
        ("--load-format dummy", options.load_format == "dummy"),
        ("--quantization", options.quantization),
    ):
        if given and not native:
            raise StartupError(f"{flag} needs one of the native architectures; drop it.")
    context_len = options.model.max_model_len
    weights = None if options.load_format == "dummy" else Weights(options.model.folder, config)
    kernels = backends.choose(options, weights.dtype if weights else torch.bfloat16, shard)
    if options.block_size % kernels.block_multiple:
        raise StartupError(f"--block-size must be a multiple of {kernels.block_multiple} with {kernels.name} kernels.")

    dtype = kernels.dtype if native else kernels.activation_dtype
    source = weights or DummyWeights(kernels.device, dtype)
    weight_bytes = source.num_values * (1 if options.quantization else dtype.itemsize) // shard.size
    if weight_bytes >= sizing.allowed_bytes(options, kernels.device, shard):
        raise sizing.too_big(weight_bytes)
    try:
        model = _build(options, source, kernels, context_len, shard)
        adaptable = _make_adapter_slots(options, model)
        weights_fingerprint = fingerprints.of_weights(
            options, weights.finish() if weights else None, model, native=native
        )
        # Counted again: random weights are not known until they are taken, and int8 leaves some as they were.
        weight_bytes = source.num_values * dtype.itemsize // shard.size
        if options.quantization:
            weight_bytes = int8.held_bytes(model)
        if draft := speculation.load_draft(options, kernels, context_len):
            weight_bytes += weight_bytes * draft.num_values // source.num_values
        limits = sizing.scheduler_config(
            options, model, context_len, weight_bytes, shard, draft.model if draft else None
        )
        # The reference kernels read the device at every layer, so there is nothing to overlap or to capture.
        on_a_gpu = options.like_a_gpu or (kernels.name == "triton" and kernels.device.type == "cuda")
        async_scheduling = on_a_gpu and not options.model.pooling
        planner = speculation.make_planner(
            options, model, limits, draft, source.num_values, async_scheduling=async_scheduling
        )
        # Ranks that each looked for the sequence at fault could come to disagree.
        engine = Engine(
            model,
            limits,
            enforce_eager=options.enforce_eager,
            async_scheduling=async_scheduling,
            isolate_failures=shard.size == 1,
            speculation=planner,
        )
    except torch.OutOfMemoryError:
        raise sizing.too_big(weight_bytes) from None

    _log.info(
        "Loaded %.0f MB of %s weights in %.1f s: %s kernels (%s), a context of %d tokens and a cache of %d",
        *(weight_bytes / 1e6, options.quantization or str(dtype).removeprefix("torch."), time.monotonic() - started),
        *(kernels.name, kernels.hardware, limits.context_len, limits.num_blocks * limits.block_size),
    )
    numerics_fingerprint = fingerprints.of_numerics(kernels, dtype, shard.size, native=native)
    return Loaded(engine, weights_fingerprint, numerics_fingerprint, adaptable)


def _make_adapter_slots(options: EngineConfig, model: Model) -> dict[str, tuple[int, int]]:
    if not options.enable_lora:
        return {}
    if isinstance(model, CausalModel) and (
        shapes := model.make_adapter_slots(options.max_loras, options.max_lora_rank)
    ):
        return shapes
    raise StartupError("LoRA needs one of the native architectures, served for generation; drop its flags.")


def _build(
    options: EngineConfig, source: Weights | DummyWeights, kernels: Kernels, context_len: int, shard: ParallelGroup
) -> CausalModel | PoolingModel:
    hidden = True if shard.rank or isinstance(source, DummyWeights) else None  # None shows it on a terminal
    with tqdm(
        desc="Loading weights", total=source.num_values, unit="", unit_scale=True, leave=False, disable=hidden
    ) as bar:
        if isinstance(source, Weights):
            source.on_read = bar.update
        build = pooling_registry.build if options.model.pooling else registry.build
        try:
            return build(options, cast(Weights, source), kernels, context_len, shard)
        except KeyError as error:
            raise StartupError(f"The model's config.json lacks {error}; add it, or use --hf-overrides.") from None
