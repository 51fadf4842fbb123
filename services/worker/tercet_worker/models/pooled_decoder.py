"""A native decoder as an embedder, a classifier or a reranker."""

from pathlib import Path

import torch
from torch import Tensor

from tercet.model.pooling.spec import PoolingSpec
from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.kernels.base import Batch, CacheShape, Kernels, LayerCache
from tercet_worker.layers.pooler import Pooled, Step, projection
from tercet_worker.models import layout
from tercet_worker.models.base import WeightSource
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.families import Architecture
from tercet_worker.models.tensor_names import LM_HEAD
from tercet_worker.models.weights import names_in


def score_head(weights: WeightSource, kernels: Kernels, size: int, width: int) -> Step:
    """What transformers puts on a language model to classify with."""
    names = names_in(weights)
    if names and "score.weight" not in names:
        raise StartupError(
            "The checkpoint has no score.weight to classify with; to score by tokens' logits, "
            "set classifier_from_token and method with --hf-overrides."
        )
    bias = weights.take("score.bias", size) if "score.bias" in names else None
    return projection(kernels, weights.take("score.weight", size, width), bias)


def _token_id(token: int | str, folder: Path, vocab_size: int) -> int:
    found: int | None = token if isinstance(token, int) else None
    if isinstance(token, str) and (path := folder / "tokenizer.json").exists():
        from tokenizers import Tokenizer

        found = Tokenizer.from_file(str(path)).token_to_id(token)
    if found is None or not 0 <= found < vocab_size:
        raise StartupError(
            f"{token!r} in classifier_from_token is not in the model's tokenizer.json; give a token's id."
        )
    return found


class PooledDecoder(Pooled):
    def __init__(
        self,
        arch: Architecture,
        spec: PoolingSpec,
        folder: Path,
        weights: WeightSource,
        kernels: Kernels,
        context_len: int,
        shard: ParallelGroup,
        *,
        int8: bool = False,
    ) -> None:
        super().__init__(spec, kernels)
        arch = layout.fit(arch, weights)
        self.vocab_size, self.hidden_size = arch.vocab_size, arch.hidden_size
        tokens = [_token_id(token, folder, self.vocab_size) for token in spec.score_tokens]
        rows = None
        if tokens and not arch.tied_head:
            rows = weights.take(LM_HEAD, self.vocab_size, self.hidden_size)[tokens]
        if spec.head in ("sequence", "token"):
            self.steps.append(score_head(weights, kernels, spec.output_size, self.hidden_size))
        for suffix in ("score.weight", "score.bias"):
            weights.discard(suffix)

        self.decoder = Decoder(arch, weights, kernels, context_len, shard, head=False, int8=int8)
        self.recordable, self.whole_prompts = self.decoder.recordable, spec.modes != ("lasttoken",)
        self.short_rotary = self.decoder.short_rotary
        if tokens:
            self.steps.append(projection(kernels, self._embeddings(tokens) if rows is None else rows))
            if len(tokens) > spec.output_size:
                self.steps.append(torch.diff)

    def _embeddings(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor(tokens, device=self.kernels.device)
        return self.kernels.embed(self.decoder.embedding, Batch(ids, ids, ids, ids, ids, ids))

    def cache_shape(self, block_size: int) -> CacheShape:
        return self.decoder.cache_shape(block_size)

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        return self.decoder.forward(batch, cache)
