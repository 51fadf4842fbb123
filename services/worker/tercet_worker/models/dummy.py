"""Random weights, for measuring a model's speed without its checkpoint."""

import zlib

import torch
from torch import Tensor


class DummyWeights:
    """Each tensor is a function of its name, so that every rank and every worker makes the same."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.num_values = 0

    def take(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        self.num_values += tensor.numel()
        return tensor.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)

    def discard(self, suffix: str) -> None:
        pass
