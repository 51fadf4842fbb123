"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from tercet.model.config import ModelConfig
from tercet_worker.config import LoraWeights, PoolingParams
from tercet_worker.distributed.stage import Stage
from tercet_worker.kernels.base import Batch, Cache, Kernels
from tercet_worker.kv_cache.spec import KVCacheSpec
from tercet_worker.layers.linear import ParallelLinear
from tercet_worker.layers.pooler import Pooler
from tercet_worker.models.media import MediaInputs


class Model(nn.Module, ABC):
    kernels: Kernels
    vocab_size: int
    hidden_size: int
    cache_specs: list[KVCacheSpec]
    """One for each layer's cache, in the order in which `forward` gets them."""
    embedding_scale: float = 1.0
    """Prompt embeddings are divided by this before `forward` sees them."""
    takes_embeds: bool = True
    """Embeddings can stand in for tokens."""
    recordable: bool = True
    """`forward` touches activations through `kernels` alone, so `Kernels.capture` can take it."""
    short_rotary: range = range(0)
    """Where rotary factors depend on a sequence's length: the `Batch.rotary_rows` of one no longer than this range."""
    stage: Stage = Stage()

    @property
    def stage_specs(self) -> list[list[KVCacheSpec]]:
        """The `cache_specs` of each stage of the pipeline that this model is a part of."""
        return [self.cache_specs]

    @abstractmethod
    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        """Hidden states, `[rows, hidden_size]`."""


class CausalModel(Model):
    graphable: bool = True
    """`forward` never reads a tensor's values on the host, so `Kernels.graph` can take it."""

    def __init__(self) -> None:
        super().__init__()
        self.media: MediaInputs | None = None

    def reserve_rows(self, max_rows: int) -> None:
        """Before any `prepare` or recording: a step has at most this many."""

    def prepare(self, batch: Batch) -> Batch:
        """What `forward` is given. This is never recorded, and may fill buffers that `forward` reads."""
        return batch

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 `[rows, vocab_size]`"""

    def make_adapter_slots(self, count: int, rank: int) -> dict[str, tuple[int, int]]:
        """Before any `forward`. Returns the shape of each module that an adapter may add to; none if it takes none."""
        return dict(item for linear in self._linears() for item in linear.make_adapter_slots(count, rank).items())

    def load_adapter(self, slot: int, adapter: LoraWeights) -> None:
        for linear in self._linears():
            linear.load_adapter(slot, adapter)

    def _linears(self) -> list[ParallelLinear]:
        return [module for module in self.modules() if isinstance(module, ParallelLinear)]


class EncoderDecoderModel(CausalModel):
    """A sequence starts with the rows of one item, which `forward` never gets."""

    takes_embeds = False
    encoder_rows: int

    @abstractmethod
    def write_cross_cache(self, batch: Batch, cache: list[Cache]) -> None:
        """Of such rows, which are `batch.embeds`. It is never recorded."""


class PoolingModel(Model):
    whole_prompts: bool = True
    """A prompt must be computed in one step, with none of it from the prefix cache: attention looks ahead, or the
    pooler reads more than the last token."""

    def __init__(self, model: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        assert model.pooling
        self.kernels, self.vocab_size, self.pooler = kernels, model.vocab_size, Pooler(model.pooling, kernels)

    def prepare(self, batch: Batch, inputs: Sequence[PoolingParams]) -> Batch:
        """What `forward` is given. Unlike `forward`, this is never recorded. `inputs` has one for each sequence."""
        return batch
