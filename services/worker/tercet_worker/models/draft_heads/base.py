"""What the engine needs of a draft head, and a decoder that has one."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from tercet_worker.config import LoraWeights
from tercet_worker.kernels.base import Batch, Cache
from tercet_worker.kernels.operations.elementwise import ElementwiseOperations, columns_of
from tercet_worker.kv_cache.spec import BlockEndSpec, FullAttentionSpec, SlidingWindowSpec
from tercet_worker.layers.attention import Attention
from tercet_worker.layers.latent_attention import LatentAttention
from tercet_worker.models.base import CausalModel
from tercet_worker.models.decoder import Decoder


class DraftHead(nn.Module, ABC):
    """A row is a token, and in `Batch.embeds` the features of the position before it. It predicts the next token.

    There is one attention layer, and nothing before it mixes rows. So a row's keys and values cost a few products,
    and only a row that drafts runs the whole head.
    """

    hidden_size: int
    """Of the features, and of what `forward` gives, which stands in for them once a draft token has no true ones."""
    attention: Attention | LatentAttention
    streams: tuple[int, ...] = ()
    """The decoder's layers whose inputs make the features. With none, they are its final hidden states."""
    values_read: int = 0
    """What to add to the number of its own weights for those that a row reads: it may share or skip whole tables."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.kernels, self.elementwise = decoder.kernels, decoder.kernels.operations(ElementwiseOperations)

    @property
    def window(self) -> int:
        return spec.window if isinstance(spec := self.attention.cache_spec, SlidingWindowSpec) else 0

    def combine(self, streams: list[Tensor]) -> Tensor:
        """The features, from the inputs of the layers in `streams`."""
        raise NotImplementedError

    @abstractmethod
    def before_attention(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Attention's input, and the residual stream."""

    @abstractmethod
    def after_attention(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32, over the decoder's vocabulary. It is never recorded."""

    def write_cache(self, batch: Batch, cache: Cache) -> Tensor:
        """As `forward`, as far as the keys and values. The result means nothing."""
        return self.attention.write_cache(self.before_attention(batch)[0], cache, batch)  # type: ignore[arg-type]

    def forward(self, batch: Batch, cache: Cache) -> Tensor:
        x, residual = self.before_attention(batch)
        return self.after_attention(self.attention.forward(x, cache, batch), residual, batch)  # type: ignore[arg-type]


class DecoderWithHead(CausalModel):
    """`forward` runs the decoder alone. A row of its result starts with the hidden state and ends with the features,
    which may be the same columns. The last two caches are the head's: its attention's, and each block's last features.
    """

    def __init__(self, decoder: Decoder, head: DraftHead) -> None:
        super().__init__()
        self.decoder, self.head, self.kernels, self.media = decoder, head, decoder.kernels, decoder.media
        self.vocab_size, self.hidden_size = decoder.vocab_size, decoder.hidden_size
        self.embedding_scale, self.takes_embeds = decoder.embedding_scale, decoder.takes_embeds
        self.short_rotary = decoder.short_rotary
        self.graphable = all(kind.graphable for kind in self.kernels.operations_in_use.values())
        self.recordable = self.graphable and decoder.recordable
        spec = head.attention.cache_spec
        if isinstance(spec, SlidingWindowSpec):  # one layer's window is not worth a cache group
            spec = FullAttentionSpec(spec.num_kv_heads, spec.head_size, shards=spec.shards)
        self.cache_specs = [*decoder.cache_specs, spec, BlockEndSpec(head.hidden_size)]

    def reserve_rows(self, max_rows: int) -> None:
        self.decoder.reserve_rows(max_rows)

    def prepare(self, batch: Batch) -> Batch:
        return self.decoder.prepare(batch)

    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        decoder, head, streams = self.decoder, self.head, []
        if not head.streams:
            return decoder.forward(batch, cache)
        for index, (x, residual) in enumerate(decoder.streams(batch, cache)):
            streams += [head.elementwise.add(x, residual, decoder.stream_scale) for at in head.streams if at == index]
        hidden, _ = decoder.final_norm.forward(x, residual)
        features = head.combine(streams)
        return head.elementwise.join([columns_of(hidden), columns_of(features)])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden[:, : self.hidden_size].contiguous())

    def make_adapter_slots(self, count: int, rank: int) -> dict[str, tuple[int, int]]:
        return self.decoder.make_adapter_slots(count, rank)

    def load_adapter(self, slot: int, adapter: LoraWeights) -> None:
        self.decoder.load_adapter(slot, adapter)
