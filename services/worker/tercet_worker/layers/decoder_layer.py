"""A decoder's layer: norms around a mixer and a feed-forward."""

from typing import Protocol

from torch import Tensor, nn

from tercet_worker.kernels.base import Batch, LayerCache
from tercet_worker.kv_cache.spec import KVCacheSpec
from tercet_worker.layers.norm import RMSNorm


class Mixer(Protocol):
    """Mixes a token with those before it, as attention does. Its result is whole on every rank."""

    cache_spec: KVCacheSpec
    window: int  # how many tokens a token sees, or 0 for all

    def forward(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor: ...


class FeedForward(Protocol):
    """Transforms each token alone, as an MLP does. Its result is whole on every rank."""

    def forward(self, x: Tensor, batch: Batch) -> Tensor: ...


class DecoderLayer(nn.Module):
    def __init__(
        self,
        mixer_norm: RMSNorm,
        mixer: Mixer,
        feed_forward_norm: RMSNorm,
        feed_forward: FeedForward,
        output_norms: tuple[RMSNorm | None, RMSNorm | None] = (None, None),
    ) -> None:
        """`output_norms` follow the mixer and the feed-forward, before their results join the residual stream."""
        super().__init__()
        self.mixer_norm, self.mixer = mixer_norm, mixer
        self.feed_forward_norm, self.feed_forward = feed_forward_norm, feed_forward
        self.mixer_output_norm, self.feed_forward_output_norm = output_norms

    def forward(self, x: Tensor, residual: Tensor | None, cache: LayerCache, batch: Batch) -> tuple[Tensor, Tensor]:
        """The residual stream, coming and going, is `x + residual`: the next norm does the addition."""
        x, residual = self.mixer_norm.forward(x, residual)
        x = self.mixer.forward(x, cache, batch)
        if norm := self.mixer_output_norm:
            x, _ = norm.forward(x)
        x, residual = self.feed_forward_norm.forward(x, residual)
        x = self.feed_forward.forward(x, batch)
        if norm := self.feed_forward_output_norm:
            x, _ = norm.forward(x)
        return x, residual
