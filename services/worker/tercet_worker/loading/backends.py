"""Picks the device and the back end."""

import logging
import os

import torch

from tercet.runtime import resources
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.kernels import self_check
from tercet_worker.kernels.base import CacheShape, Kernels
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.models import registry

_log = logging.getLogger(__name__)
_OLDEST_GPU = 8, 0
"""By compute capability: Ampere. Older cards have too little shared memory for the triton kernels' tiles."""
_OVERFLOW_FLOAT16 = "gemma2", "gemma3", "gemma3_text", "glm4"
"""Model types whose hidden states can pass float16's largest number, whatever their weights are stored in."""


def choose(config: EngineConfig, stored: torch.dtype, group: ParallelGroup) -> Kernels:
    """`stored` is the checkpoint's dtype."""
    _check_cache_dtype(config)
    asked: torch.dtype | None = None if config.dtype == "auto" else getattr(torch, config.dtype)
    threads = max(1, (config.num_threads or resources.cores()) // group.size)
    if config.placements:
        threads = config.placements[group.local_rank].num_threads
    if config.kernels != "cpu" and torch.cuda.is_available():
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        torch.cuda.set_device(device := torch.device("cuda", group.local_rank))
        wide = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        # A vector is an encoder's whole answer, so it needs float16's precision more than bfloat16's range.
        pooling = config.model.pooling
        precise = stored == torch.float16 or (stored == torch.float32 and pooling and not pooling.causal)
        precise = precise and config.model.hf_config.get("model_type") not in _OVERFLOW_FLOAT16
        kernels = _for_gpu(config, device, asked or (torch.float16 if precise else wide), group)
    elif config.kernels == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise StartupError("--kernels triton needs an NVIDIA GPU, and torch sees none; use --kernels cpu.")
        kernels = _triton(config, torch.device("cpu"), asked or stored)
    else:
        kernels = _for_cpu(config, asked, stored, threads, group)
    if config.block_size % kernels.block_multiple:
        raise StartupError(f"--block-size must be a multiple of {kernels.block_multiple} with {kernels.name} kernels.")
    return kernels.with_fp8_cache(config.kv_cache_dtype == "fp8")


def _check_cache_dtype(config: EngineConfig) -> None:
    pooling = config.model.pooling
    if config.kv_cache_dtype != "auto" and pooling and not (pooling.causal and registry.is_native(config.model)):
        raise StartupError(
            f"--kv-cache-dtype {config.kv_cache_dtype} has no use for this model, which keeps no cache from one step "
            "to the next; drop it."
        )


def _triton(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    from tercet_worker.kernels.triton.backend import TritonKernels

    return TritonKernels(device, dtype, deterministic=config.deterministic)


def _for_gpu(config: EngineConfig, device: torch.device, dtype: torch.dtype, group: ParallelGroup) -> Kernels:
    if config.kernels == "reference" or dtype == torch.float32:
        if config.kernels == "triton" or config.deterministic:
            flag = "--deterministic" if config.deterministic else "--kernels triton"
            raise StartupError(f"{flag} needs the triton kernels in 16 bits; set --dtype auto and --kernels auto.")
        return ReferenceKernels(device, dtype)
    kernels, problem = _checked_triton(config, device, dtype, group)
    if group.all_reduce_min(not problem, device) and kernels:
        return kernels
    problem = problem or "failed on another rank"
    if config.deterministic:
        raise StartupError(f"The triton kernels {problem}; mend that, or drop --deterministic.")
    _log.error("THE TRITON KERNELS %s. SERVING ON THE MUCH SLOWER REFERENCE KERNELS.", problem)
    return ReferenceKernels(device, dtype)


def _checked_triton(
    config: EngineConfig, device: torch.device, dtype: torch.dtype, group: ParallelGroup
) -> tuple[Kernels | None, str | None]:
    """The kernels, or else what is wrong with them."""
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < _OLDEST_GPU:
        return None, (
            f"need compute capability {_OLDEST_GPU[0]}.{_OLDEST_GPU[1]} or more (an A100, A10 or L4, or newer), "
            f"and the {torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}"
        )
    heads, kv_heads, head_size = registry.estimate_heads(config.model.hf_config)
    shape = CacheShape(1, max(1, kv_heads // group.size), head_size, config.block_size)
    try:
        kernels = _triton(config, device, dtype)
        own_heads = shape.num_kv_heads * max(1, heads // group.size // shape.num_kv_heads)
        wrong = self_check.mismatch(kernels, own_heads, shape)
        if config.kv_cache_dtype == "fp8" and not wrong:  # an image's encoder still attends in 16 bits
            wrong = self_check.mismatch(kernels.with_fp8_cache(), own_heads, shape)
            wrong = wrong and f"{wrong} over an FP8 cache"
        if config.deterministic and not wrong and self_check.attention_varies(kernels, own_heads, shape):
            wrong = "attention, whose bits depend on the batch"
    except Exception as error:  # no triton, no C compiler for its launcher, or a card that it cannot compile for
        return None, f"do not run here ({type(error).__name__}: {str(error).strip()[-300:]})"
    return (None, f"give wrong results in {wrong}") if wrong else (kernels, None)


def _for_cpu(
    config: EngineConfig, asked: torch.dtype | None, stored: torch.dtype, threads: int, group: ParallelGroup
) -> Kernels:
    if config.kernels != "reference":
        try:
            from tercet_worker.kernels.cpu.backend import CpuKernels
        except ImportError as error:
            if config.kernels == "cpu":
                raise StartupError(f"Cannot use --kernels cpu ({error}); use --kernels reference.") from None
            _log.warning("Serving on the slow reference kernels: %s", error)
        else:
            # For a native model the kernels have the only thread pool.
            torch.set_num_threads(1 if registry.is_native(config.model) else threads)
            return _with_amx(config, asked or stored, threads, group) or CpuKernels(asked or stored, threads)
    if config.deterministic:
        raise StartupError("--deterministic needs the cpu or triton kernels; drop it, or set --kernels auto.")
    torch.set_num_threads(threads)
    return ReferenceKernels(torch.device("cpu"), asked or torch.float32)  # most CPUs only emulate 16-bit arithmetic


def _with_amx(config: EngineConfig, dtype: torch.dtype, threads: int, group: ParallelGroup) -> Kernels | None:
    """Ranks must agree on the bfloat16 tiles. They may differ on the integer ones, which change no result."""
    from tercet_worker.kernels.cpu.amx import backend, instructions

    if config.amx == "off":
        return None
    if config.amx == "bfloat16" and dtype != torch.bfloat16:
        raise StartupError("--amx bfloat16 needs bfloat16 weights; add --dtype bfloat16, or set --amx auto.")
    problem = instructions.why_unavailable()
    if config.amx == "auto":
        return None if problem else backend.AmxKernels(dtype, threads)
    problem = problem or backend.check_bfloat16()
    if group.all_reduce_min(not problem, torch.device("cpu")):
        return backend.AmxKernels(dtype, threads, for_bfloat16=True)
    _log.warning("Serving without AMX tiles: %s.", problem or "they failed on another rank")
    return None
