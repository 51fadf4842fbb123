"""The scales of an FP8 cache, as an attention module has them in a checkpoint."""

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.layers.weights import Checkpoint, WeightLoader

SCALE_NAMES = "k_scale", "v_scale"
"""Under an attention module, whatever the files call them."""
DROP_FLAG = "drop --kv-cache-dtype"


def load_cache_scales(loader: WeightLoader, num_kv_heads: int) -> Tensor | None:
    """As `AttentionParams` has them, for this rank's heads. None if the cache is not FP8, or the module has none."""
    if (scales := _read(loader, num_kv_heads)) is None:
        return None
    start, stop, _ = loader.group.partition(num_kv_heads)
    return scales[:, start:stop].contiguous().to(loader.kernels.device)


def load_latent_scale(loader: WeightLoader) -> float:
    """Makers calibrate the two on different parts of what is cached, or of what it expands to. The larger suits all."""
    return 1.0 if (scales := _read(loader, 1)) is None else float(scales.max())


def _read(loader: WeightLoader, num_heads: int) -> Tensor | None:
    weights = loader.weights
    if not (loader.kernels.has_fp8_cache and isinstance(weights, Checkpoint)):
        return None
    names = [loader.prefix + name for name in SCALE_NAMES if weights.holds(loader.prefix + name)]
    scales = [_checked(name, weights.read(name), num_heads) for name in names]
    return torch.stack([scales[0], scales[-1]]) if scales else None  # one alone is for both


def _checked(name: str, scales: Tensor, num_heads: int) -> Tensor:
    if scales.numel() != 1 and not (scales.numel() == len(scales) == num_heads):
        allowed = "one scale" + f", or one for each of its {num_heads} key-value heads" * (num_heads > 1)
        raise StartupError(f"{name} is {list(scales.shape)}, but this layer's FP8 cache takes {allowed}; {DROP_FLAG}.")
    scales = scales.float().flatten()
    if not ((scales > 0) & scales.isfinite()).all():
        raise StartupError(f"{name} is not a positive number; calibrate the model again, or {DROP_FLAG}.")
    return scales.expand(num_heads)
