"""Builds an engine: picks the device and back end, loads the model, and sizes the cache. All that knows of devices."""

import hashlib
import json
import logging
import time
from typing import NamedTuple

import torch
from tqdm import tqdm

from tercet import __version__, checkpoint, resources
from tercet.errors import StartupError
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.kernels.base import Kernels
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.models.base import CausalModel
from tercet_worker.models.llama import Llama
from tercet_worker.models.weights import Weights
from tercet_worker.options import EngineOptions

_log = logging.getLogger(__name__)
_ARCHITECTURES = {"llama": Llama}
_CPU_CACHE_BYTES = 4 << 30


class Loaded(NamedTuple):
    engine: Engine
    weights_fingerprint: str
    numerics_fingerprint: str


def load(options: EngineOptions) -> Loaded:
    config, started = options.config, time.monotonic()
    if (architecture := _ARCHITECTURES.get(config.get("model_type", ""))) is None:
        known = ", ".join(_ARCHITECTURES)
        raise StartupError(f"The model type {config.get('model_type')!r} is not supported; choose one of: {known}.")
    if config.get("quantization_config"):
        raise StartupError("Quantized checkpoints are not supported; give the unquantized model.")
    context_len = checkpoint.context_len(config, options.max_model_len)
    weights = Weights(options.folder)
    kernels = _choose_kernels(options, weights.dtype)
    if options.block_size % kernels.block_multiple:
        raise StartupError(f"--block-size must be a multiple of {kernels.block_multiple} with {kernels.name} kernels.")

    weight_bytes = weights.num_values * kernels.dtype.itemsize
    spare_bytes = int(options.gpu_memory_utilization * _total_memory(kernels.device)) - weight_bytes
    if spare_bytes <= 0:
        raise StartupError(
            f"The weights need {weight_bytes / 1e9:.1f} GB, more than --gpu-memory-utilization allows here; "
            "raise it, or choose a smaller model."
        )
    with tqdm(
        desc="Loading weights", total=weights.num_values, unit="", unit_scale=True, leave=False, disable=None
    ) as bar:
        weights.on_read = bar.update
        try:
            model = architecture(config, weights, kernels, context_len)
        except KeyError as error:
            raise StartupError(f"The model's config.json lacks {error}; add it, or use --hf-overrides.") from None
    # The configuration counts too: the same tensors under another rotary base are another model.
    weights_fingerprint = _digest(weights.finish(), {k: v for k, v in config.items() if k != "transformers_version"})

    limits = _scheduler_config(options, model, context_len, spare_bytes)
    engine = Engine(model, limits, eager=options.enforce_eager)
    _log.info(
        "Loaded %.0f MB of %s weights in %.1f s: %s kernels (%s), a context of %d tokens and a cache of %d",
        *(weight_bytes / 1e6, str(kernels.dtype).removeprefix("torch."), time.monotonic() - started),
        *(kernels.name, kernels.hardware, limits.context_len, limits.num_blocks * limits.block_size),
    )
    return Loaded(engine, weights_fingerprint, _digest(__version__, kernels.name, kernels.hardware, str(kernels.dtype)))


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _choose_kernels(options: EngineOptions, stored: torch.dtype) -> Kernels:
    asked: torch.dtype | None = None if options.dtype == "auto" else getattr(torch, options.dtype)
    if options.kernels != "cpu" and torch.cuda.is_available():
        return ReferenceKernels(torch.device("cuda"), asked or stored)
    threads = options.num_threads or resources.cores()
    if options.kernels != "reference":
        try:
            from tercet_worker.kernels.cpu.backend import CpuKernels
        except ImportError as error:
            if options.kernels == "cpu":
                raise StartupError(f"Cannot use --kernels cpu ({error}); use --kernels reference.") from None
            _log.warning("Serving on the slow reference kernels: %s", error)
        else:
            torch.set_num_threads(1)  # the kernels have the only thread pool
            return CpuKernels(asked or stored, threads)
    torch.set_num_threads(threads)
    return ReferenceKernels(torch.device("cpu"), asked or torch.float32)  # most CPUs only emulate 16-bit arithmetic


def _total_memory(device: torch.device) -> int:
    return resources.memory_bytes() if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]


def _scheduler_config(
    options: EngineOptions, model: CausalModel, context_len: int, spare_bytes: int
) -> SchedulerConfig:
    on_cpu, block_size = model.kernels.device.type == "cpu", options.block_size
    block_bytes = model.cache_shape(block_size).block_bytes(model.kernels.cache_dtype)
    if options.num_gpu_blocks_override:
        num_blocks = options.num_gpu_blocks_override
    elif options.kv_cache_memory_bytes:
        num_blocks = options.kv_cache_memory_bytes // block_bytes
    elif on_cpu:  # a CPU's memory is shared with everything else on the machine
        num_blocks = min(spare_bytes // 2, _CPU_CACHE_BYTES) // block_bytes
    else:  # the rest is for activations
        num_blocks = int(0.8 * min(spare_bytes, torch.cuda.mem_get_info(model.kernels.device)[0])) // block_bytes
    if num_blocks * block_bytes > spare_bytes:
        raise StartupError(
            f"A cache of {num_blocks * block_bytes / 1e9:.1f} GB does not fit beside the weights; lower it."
        )

    if (capacity := num_blocks * block_size) < context_len:
        if options.max_model_len or capacity < 2:
            raise StartupError(
                f"The cache holds {capacity} tokens, less than one context of {context_len}; "
                "lower --max-model-len or raise --kv-cache-memory-bytes."
            )
        _log.warning(
            "The cache holds %d tokens, so the context is cut to that; raise --kv-cache-memory-bytes", capacity
        )
        context_len = capacity

    least = 1 if options.enable_chunked_prefill else context_len
    budget = options.max_num_batched_tokens or max(512 if on_cpu else 8192, least)
    if budget < least:
        raise StartupError(
            f"Without chunked prefill, --max-num-batched-tokens must be at least {context_len}; raise it."
        )
    return SchedulerConfig(
        context_len=context_len,
        num_blocks=num_blocks,
        block_size=block_size,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=budget,
        chunked_prefill=options.enable_chunked_prefill,
        prefix_caching=options.enable_prefix_caching,
        by_priority=options.scheduling_policy == "priority",
    )
