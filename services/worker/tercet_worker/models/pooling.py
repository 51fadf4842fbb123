"""Any native decoder as an embedder, a classifier or a reranker."""

from pathlib import Path

import torch
from torch import Tensor

from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Batch, Cache
from tercet_worker.kernels.quantized_weight import widen
from tercet_worker.layers.pooler import Pooler, head_linear, load_head_linear
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.base import PoolingModel
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.tensor_names import LM_HEAD


def add_score_head(pooler: Pooler, loader: WeightLoader, hidden_size: int) -> None:
    """What transformers puts on a language model to classify with."""
    if loader.weights.names and not loader.has("score.weight"):
        raise StartupError(
            "The checkpoint has no score.weight to classify with; to score by tokens' logits, "
            "set classifier_from_token and method with --hf-overrides."
        )
    score = loader.under("score")
    pooler.head.append(load_head_linear(score, hidden_size, pooler.spec.output_size, bias=score.has("bias")))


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


class DecoderForPooling(PoolingModel):
    def __init__(self, family: type[Decoder], model: ModelConfig, loader: WeightLoader) -> None:
        super().__init__(model, loader.kernels)
        pooler, spec = self.pooler, self.pooler.spec
        self.hidden_size = family.with_defaults(model.hf_config)["hidden_size"]
        tokens = [_token_id(token, model.folder, self.vocab_size) for token in spec.score_tokens]
        if spec.head in ("sequence", "token"):
            add_score_head(pooler, loader, self.hidden_size)
        self.decoder = family(model, loader)
        self.recordable, self.short_rotary = self.decoder.recordable, self.decoder.short_rotary
        self.takes_embeds = self.decoder.takes_embeds
        self.cache_specs, self.whole_prompts = self.decoder.cache_specs, spec.modes != ("lasttoken",)
        if tokens:
            pooler.head.append(head_linear(self.kernels, self._lm_head_rows(loader, tokens)))
            pooler.head.append(self.decoder.finish_logits)
            if len(tokens) > spec.output_size:
                pooler.head.append(torch.diff)
        loader.weights.discard(LM_HEAD, "score.weight", "score.bias")

    def _lm_head_rows(self, loader: WeightLoader, tokens: list[int]) -> Tensor:
        if not self.decoder.tied:
            head = loader.weights.take_weight(LM_HEAD, self.vocab_size, self.hidden_size)
            return widen(head[torch.tensor(tokens)], torch.float32)
        ids = torch.tensor(tokens, device=self.kernels.device)
        return self.kernels.embed(self.decoder.embedding, Batch(ids, ids, ids, ids, ids, ids))

    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        return self.decoder.forward(batch, cache)
