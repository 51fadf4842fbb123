"""A decoder's layer: norms around a mixer and a feed-forward."""

from typing import Any, Protocol

from torch import Tensor, nn

from tercet_worker.kernels.base import Batch, Cache
from tercet_worker.kv_cache.spec import KVCacheSpec
from tercet_worker.layers.norm import NoNorm, RMSNorm


class Mixer(Protocol):
    """Mixes a token with those before it, as attention does. Its result is whole on every rank."""

    @property
    def cache_spec(self) -> KVCacheSpec | None:
        """None if it reads the cache of an earlier layer, which `Decoder.cache_source` names."""

    def forward(self, x: Tensor, cache: Any, batch: Batch) -> Tensor:
        """`cache` is of the kind that the spec asks for."""


class FeedForward(Protocol):
    """Transforms each token alone, as an MLP does. Its result is whole on every rank."""

    def forward(self, x: Tensor, batch: Batch) -> Tensor: ...


class DecoderLayer(nn.Module):
    def __init__(
        self,
        mixer_norm: RMSNorm | NoNorm | None = None,
        mixer: Mixer | None = None,
        feed_forward_norm: RMSNorm | NoNorm | None = None,
        feed_forward: FeedForward | None = None,
        output_norms: tuple[RMSNorm | None, RMSNorm | None] = (None, None),
    ) -> None:
        """The mixer or the feed-forward may be left out, with its norm.

        `output_norms` follow the two, before their results join the residual stream.
        """
        super().__init__()
        assert (mixer is None) == (mixer_norm is None)
        assert (feed_forward is None) == (feed_forward_norm is None)
        self.mixer_norm, self.mixer = mixer_norm, mixer
        self.feed_forward_norm, self.feed_forward = feed_forward_norm, feed_forward
        self.mixer_output_norm, self.feed_forward_output_norm = output_norms

    def forward(
        self, x: Tensor, residual: Tensor | None, cache: Cache | None, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """The residual stream, coming and going, is `x + residual`: the next norm does the addition."""
        if (norm := self.mixer_norm) and (mixer := self.mixer):
            x, residual = norm.forward(x, residual)
            x = mixer.forward(x, cache, batch)
            if output_norm := self.mixer_output_norm:
                x, _ = output_norm.forward(x)
        if (norm := self.feed_forward_norm) and (feed_forward := self.feed_forward):
            x, residual = norm.forward(x, residual)
            x = feed_forward.forward(x, batch)
            if output_norm := self.feed_forward_output_norm:
                x, _ = output_norm.forward(x)
        return x, residual
