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
from tercet_worker.models import pooling_registry, registry

_log = logging.getLogger(__name__)
_OLDEST_GPU = 8, 0
"""By compute capability: Ampere. Older cards have too little shared memory for the triton kernels' tiles."""


def is_native(options: EngineConfig) -> bool:
    if options.model.pooling:
        return pooling_registry.is_native(options)
    return registry.is_native(options.model.hf_config, options.model.trust_remote_code)


def choose(options: EngineConfig, stored: torch.dtype, shard: ParallelGroup) -> Kernels:
    asked: torch.dtype | None = None if options.dtype == "auto" else getattr(torch, options.dtype)
    threads = max(1, (options.num_threads or resources.cores()) // shard.size)
    if options.kernels != "cpu" and torch.cuda.is_available():
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        torch.cuda.set_device(device := torch.device("cuda", shard.rank))
        wide = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        # A vector is an encoder's whole answer, so it needs float16's precision more than bfloat16's range.
        precise = stored == torch.float16 or (
            stored == torch.float32 and options.model.pooling and not options.model.pooling.causal
        )
        return _for_gpu(options, device, asked or (torch.float16 if precise else wide), shard)
    if options.kernels == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise StartupError("--kernels triton needs an NVIDIA GPU, and torch sees none; use --kernels cpu.")
        return _triton(options, torch.device("cpu"), asked or stored)
    return _for_cpu(options, asked, stored, threads)


def _triton(options: EngineConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    from tercet_worker.kernels.triton.backend import TritonKernels

    return TritonKernels(device, dtype, deterministic=options.deterministic)


def _for_gpu(options: EngineConfig, device: torch.device, dtype: torch.dtype, shard: ParallelGroup) -> Kernels:
    if options.kernels == "reference" or dtype == torch.float32:
        if options.kernels == "triton" or options.deterministic:
            flag = "--deterministic" if options.deterministic else "--kernels triton"
            raise StartupError(f"{flag} needs the triton kernels in 16 bits; set --dtype auto and --kernels auto.")
        return ReferenceKernels(device, dtype)
    problem: str | None
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < _OLDEST_GPU:
        problem = (
            f"need compute capability {_OLDEST_GPU[0]}.{_OLDEST_GPU[1]} or more (an A100, A10 or L4, or newer), "
            f"and the {torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}"
        )
        kernels = None
    else:
        kernels, problem = _checked_triton(options, device, dtype, shard)
    if shard.all_reduce_min(not problem, device) and kernels:
        return kernels
    problem = problem or "failed on another rank"
    if options.deterministic:
        raise StartupError(f"The triton kernels {problem}; mend that, or drop --deterministic.")
    _log.error("THE TRITON KERNELS %s. SERVING ON THE MUCH SLOWER REFERENCE KERNELS.", problem)
    return ReferenceKernels(device, dtype)


def _checked_triton(
    options: EngineConfig, device: torch.device, dtype: torch.dtype, shard: ParallelGroup
) -> tuple[Kernels | None, str | None]:
    """The kernels, or else what is wrong with them."""
    heads, kv_heads, head_size = registry.head_shape(options.model.hf_config)
    shape = CacheShape(1, max(1, kv_heads // shard.size), head_size, options.block_size)
    try:
        kernels = _triton(options, device, dtype)
        own_heads = shape.num_kv_heads * max(1, heads // shard.size // shape.num_kv_heads)
        wrong = self_check.mismatch(kernels, own_heads, shape, int8=options.quantization == "int8")
    except Exception as error:  # no triton, no C compiler for its launcher, or a card that it cannot compile for
        return None, f"do not run here ({type(error).__name__}: {str(error).strip()[-300:]})"
    return (None, f"give wrong results in {wrong}") if wrong else (kernels, None)


def _for_cpu(options: EngineConfig, asked: torch.dtype | None, stored: torch.dtype, threads: int) -> Kernels:
    if options.kernels != "reference":
        try:
            from tercet_worker.kernels.cpu.backend import CpuKernels
        except ImportError as error:
            if options.kernels == "cpu":
                raise StartupError(f"Cannot use --kernels cpu ({error}); use --kernels reference.") from None
            _log.warning("Serving on the slow reference kernels: %s", error)
        else:
            # For a native model the kernels have the only thread pool.
            torch.set_num_threads(1 if is_native(options) else threads)
            return CpuKernels(asked or stored, threads)
    if options.deterministic:
        raise StartupError("--deterministic needs the cpu or triton kernels; drop it, or set --kernels auto.")
    torch.set_num_threads(threads)
    return ReferenceKernels(torch.device("cpu"), asked or torch.float32)  # most CPUs only emulate 16-bit arithmetic
