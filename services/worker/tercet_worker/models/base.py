"""What the engine needs of a model."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from tercet_worker.kernels.base import Batch, CacheShape, Kernels, LayerCache


class CausalModel(nn.Module, ABC):
    kernels: Kernels
    vocab_size: int
    hidden_size: int

    @abstractmethod
    def cache_shape(self, block_size: int) -> CacheShape: ...

    @abstractmethod
    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        """Hidden states, `[rows, hidden_size]`. It may be recorded, so it computes through `kernels` alone."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, vocab_size]`"""
