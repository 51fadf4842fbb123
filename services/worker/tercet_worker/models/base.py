"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from typing import Protocol

from torch import Tensor, nn

from tercet_worker.kernels.base import Batch, CacheShape, Kernels, LayerCache


class WeightSource(Protocol):
    def take(self, name: str, *shape: int) -> Tensor:
        """The whole tensor, on any device. It may be a view of a file, to be sliced, copied and dropped."""

    def discard(self, suffix: str) -> None:
        """Tensors whose names end so are not needed."""


class CausalModel(nn.Module, ABC):
    kernels: Kernels
    vocab_size: int
    hidden_size: int
    embedding_scale: float = 1.0
    """Prompt embeddings are divided by this before `forward` sees them."""
    recordable: bool = True
    """`forward` touches activations through `kernels` alone, so `Kernels.capture` can take it."""
    graphable: bool = True
    """`forward` never reads a tensor's values on the host, so `Kernels.graph` can take it."""

    @abstractmethod
    def cache_shape(self, block_size: int) -> CacheShape: ...

    @abstractmethod
    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        """Hidden states, `[rows, hidden_size]`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, vocab_size]`"""
