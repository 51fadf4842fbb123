"""From hidden states to vectors and scores: pooling, a head's layers, and the activation.

Nothing here lets an input's result depend on its neighbours in the step. Products go through the kernels, sums run
along one input or one row, and functions are made of those that torch computes alike for a tensor's tail.
"""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.pooling.spec import PoolingSpec
from tercet_worker.config import PoolingParams
from tercet_worker.kernels.base import Batch, Kernels
from tercet_worker.layers.weights import WeightLoader

HeadLayer = Callable[[Tensor], Tensor]
"""From float32 rows to float32 rows."""


def _sigmoid(x: Tensor) -> Tensor:
    return (1 + (-x).exp()).reciprocal()


ACTIVATIONS: dict[str, HeadLayer] = {
    "identity": lambda x: x,
    "normalize": lambda x: functional.normalize(x, dim=-1),
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": _sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu": lambda x: x * (1 + (x * 0.5**0.5).erf()) / 2,
    "silu": lambda x: x * _sigmoid(x),
}


def head_linear(
    kernels: Kernels, weight: Tensor, bias: Tensor | None = None, activation: str = "identity"
) -> HeadLayer:
    matrix, finish = kernels.matrix(weight, bias), ACTIVATIONS[activation]
    return lambda x: finish(kernels.linear(x.to(kernels.activation_dtype).contiguous(), matrix).float())


def load_head_linear(
    loader: WeightLoader, in_features: int, out_features: int, activation: str = "identity", bias: bool = True
) -> HeadLayer:
    weight = loader.take("weight", out_features, in_features)
    return head_linear(loader.kernels, weight, loader.take("bias", out_features) if bias else None, activation)


class Pooler:
    def __init__(self, spec: PoolingSpec, kernels: Kernels) -> None:
        self.spec, self.kernels = spec, kernels
        self.head: list[HeadLayer] = []

    def forward(self, hidden: Tensor, inputs: Sequence[tuple[range, PoolingParams]]) -> list[Tensor]:
        """float32 `[size]` or `[tokens, size]` for each input, given its rows of `hidden`."""
        spec, spans = self.spec, [span for span, _ in inputs]
        skipped = np.array([params.num_unpooled for _, params in inputs])
        if spec.modes:
            x = torch.cat([self._reduce(hidden, spans, skipped, mode) for mode in spec.modes], dim=1)
        else:
            x = torch.cat([hidden[span.start : span.stop] for span in spans]).float()
        for layer in self.head:
            x = layer(x)
        if spec.logit_mean or spec.logit_sigma != 1:
            x = (x - spec.logit_mean) / spec.logit_sigma

        results: list[Tensor] = []
        for (dimensions, wanted), run in groupby(inputs, lambda pair: (pair[1].dimensions, pair[1].use_activation)):
            heights = [1 if spec.modes else len(span) for span, _ in run]
            width = dimensions or (None if spec.cuts_last else spec.output_size)
            rows, x = x[: sum(heights), :width].contiguous(), x[sum(heights) :]
            if spec.use_activation if wanted is None else wanted:
                rows = ACTIVATIONS[spec.activation](rows)
            rows = rows[:, : spec.output_size]
            results += rows.unbind() if spec.modes else rows.split(heights)
        return results

    def _reduce(self, hidden: Tensor, spans: list[range], skipped: np.ndarray, mode: str) -> Tensor:
        """float32 `[inputs, hidden_size]`. Of each span, the first `skipped` rows are left out."""

        def upload(values: np.ndarray) -> Tensor:
            return self.kernels.upload(torch.from_numpy(values))

        starts, stops = np.array([span.start for span in spans]) + skipped, np.array([span.stop for span in spans])
        if mode in ("cls", "lasttoken"):
            return hidden[upload(starts if mode == "cls" else stops - 1)].float()
        lengths = stops - starts
        offsets = lengths.cumsum() - lengths
        places = np.arange(lengths.sum()) - offsets.repeat(lengths)
        weights = places + skipped.repeat(lengths) + 1  # a token's position in its input
        pooled = functional.embedding_bag(
            upload(starts.repeat(lengths) + places),
            hidden.float().contiguous(),
            upload(offsets),
            mode="max" if mode == "max" else "sum",
            per_sample_weights=upload(weights.astype(np.float32)) if mode == "weightedmean" else None,
        )
        if mode == "max":
            return pooled
        total_weight = lengths * (2 * skipped + lengths + 1) / 2
        divisors = {"mean": lengths, "mean_sqrt_len_tokens": lengths**0.5, "weightedmean": total_weight}
        return pooled / upload(divisors[mode].astype(np.float32))[:, None]


def type_ids(inputs: Sequence[PoolingParams], batch: Batch, num_types: int, kernels: Kernels) -> Tensor | None:
    """For each row of a step of whole prompts, or None if all are 0. A type that the model lacks counts as its last."""
    if num_types < 2 or not any(params.type_ids for params in inputs):
        return None
    types = np.zeros(len(batch.token_ids), np.int64)
    for params, (start, stop) in zip(inputs, pairwise(batch.row_starts.tolist()), strict=False):
        own = np.frombuffer(params.type_ids, np.uint8)[: stop - start]
        types[start : start + len(own)] = own
    return kernels.upload(torch.from_numpy(types.clip(max=num_types - 1)))
