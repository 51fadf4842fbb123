"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from tercet_worker.config import LoraWeights, PoolingParams
from tercet_worker.kernels.base import Batch, CacheShape, Kernels, LayerCache
from tercet_worker.kv_cache.spec import FullAttentionSpec, KVCacheSpec


class WeightSource(Protocol):
    def take(self, name: str, *shape: int) -> Tensor:
        """The whole tensor, on any device. It may be a view of a file, to be sliced, copied and dropped."""

    def discard(self, suffix: str) -> None:
        """Tensors whose names end so are not needed."""


class Model(nn.Module, ABC):
    kernels: Kernels
    vocab_size: int
    hidden_size: int
    embedding_scale: float = 1.0
    """Prompt embeddings are divided by this before `forward` sees them."""
    recordable: bool = True
    """`forward` touches activations through `kernels` alone, so `Kernels.capture` can take it."""
    short_rotary: range = range(0)
    """Where rotary factors depend on a sequence's length: the `Batch.rotary_rows` of one no longer than this range."""
    windows: tuple[int, ...] = ()
    """How many tokens each layer's attention sees, or 0 for all. Empty if that is not known."""

    @abstractmethod
    def cache_shape(self, block_size: int) -> CacheShape: ...

    def cache_specs(self) -> list[KVCacheSpec]:
        """One for each layer."""
        shape = self.cache_shape(1)
        return [FullAttentionSpec(shape.num_kv_heads, shape.head_size)] * shape.num_layers

    @abstractmethod
    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        """Hidden states, `[rows, hidden_size]`."""


class Vision(nn.Module, ABC):
    """Turns square tiles of pixels into rows that stand in a prompt as tokens do."""

    tile_size: int
    rows_per_tile: int

    @abstractmethod
    def forward(self, pixels: Tensor) -> Tensor:
        """From one tile, uint8 `[tile_size, tile_size, 3]` on the device, to float32 `[rows_per_tile, hidden_size]`."""


class CausalModel(Model):
    graphable: bool = True
    """`forward` never reads a tensor's values on the host, so `Kernels.graph` can take it."""
    vision: Vision | None

    def __init__(self) -> None:
        super().__init__()
        self.vision = None

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, vocab_size]`"""

    def make_adapter_slots(self, count: int, rank: int) -> dict[str, tuple[int, int]]:
        """Before any `forward`. Returns the shape of each module that an adapter may add to; none if it takes none."""
        return {}

    def load_adapter(self, slot: int, adapter: LoraWeights) -> None:
        raise NotImplementedError


class PoolingModel(Model):
    whole_prompts: bool
    """A prompt must be computed in one step, with none of it from the prefix cache: attention looks ahead, or the
    pooler reads more than the last token."""

    def prepare(self, batch: Batch, inputs: Sequence[PoolingParams]) -> Batch:
        """What `forward` is given. Unlike `forward`, this is never recorded. `inputs` has one for each sequence."""
        return batch

    @abstractmethod
    def pool(self, hidden: Tensor, inputs: Sequence[tuple[range, PoolingParams]]) -> list[Tensor]:
        """float32 `[size]` or `[tokens, size]` for each input that ends in this step, given its rows of `hidden`."""
