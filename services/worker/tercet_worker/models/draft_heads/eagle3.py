"""EAGLE-3: a Llama or Qwen3 layer that reads several of a decoder's layers, and may know only the commoner tokens."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Batch
from tercet_worker.kernels.operations.elementwise import Columns, Normalized, columns_of
from tercet_worker.layers.attention import Attention, Heads
from tercet_worker.layers.linear import ParallelLMHead
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.rotary import FULL, SLIDING, rotary_table
from tercet_worker.layers.weights import Checkpoint, WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.draft_heads.base import DraftHead

_UNKNOWN_TOKEN_LOGIT = -1e4
"""Not -inf, so that a token which the head lacks is still drafted where a request allows no other."""
_FOR_TRAINING = "t2d", "verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq"


class Eagle3Head(DraftHead):
    def __init__(self, decoder: Decoder, config: Mapping[str, Any], loader: WeightLoader) -> None:
        """`config` is from `eagle3_config.read`."""
        super().__init__(decoder)
        self.config, self.hidden_size, self.streams = config, config["hidden_size"], config["streams"]
        self._check_fit(decoder)
        if isinstance(loader.weights, Checkpoint):
            loader.weights.rename(lambda name: re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model.")))
        loader.weights.discard(*_FOR_TRAINING)
        self._load_projection(loader, decoder.hidden_size)
        layer, size = loader.under("layers.0"), self.hidden_size
        self.embedding_norm, self.hidden_norm, self.mlp_norm = (
            self._norm(layer, name, size) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self.attention = self._build_attention(layer.under("self_attn"), decoder.max_model_len)
        self.mlp = GatedMLP(layer.under("mlp"), size, config["intermediate_size"], bias=bool(config.get("mlp_bias")))
        self.final_norm = self._norm(loader, "norm", size)
        self._load_vocabulary(loader, decoder)

    def _check_fit(self, decoder: Decoder) -> None:
        own = self.config.get("target_hidden_size", self.hidden_size) if self.streams else self.hidden_size
        if own != decoder.hidden_size or self.config["vocab_size"] < decoder.vocab_size:
            raise StartupError(
                f"The EAGLE-3 head is for a hidden_size of {own} and a vocab_size of {self.config['vocab_size']}, and "
                f"the model has {decoder.hidden_size} and {decoder.vocab_size}; choose a head that was trained for it."
            )

    def _norm(self, loader: WeightLoader, name: str, size: int) -> RMSNorm:
        return RMSNorm(loader.under(name), size, self.config["rms_norm_eps"])

    def _load_projection(self, loader: WeightLoader, stream_size: int) -> None:
        if not (width := len(self.streams) * stream_size):
            loader.weights.discard("fc.weight")
            return
        self.projection = self.kernels.matrix(loader.take_weight("fc.weight", self.hidden_size, width))
        self.joint_norm = self._norm(loader, "input_norm", width) if self.config.get("norm_before_fc") else None
        numbers = range(len(self.streams) if self.config.get("fc_norm") else 0)
        self.stream_norms = [self._norm(loader, f"fc_norm.{number}", stream_size) for number in numbers]
        loader.weights.discard("input_norm.weight")

    def _build_attention(self, loader: WeightLoader, max_len: int) -> Attention:
        config, size, count = self.config, self.hidden_size, self.config["num_attention_heads"]
        heads = Heads(count, config.get("num_key_value_heads", count), config.get("head_dim", size // count))
        kind, bias = (config.get("layer_types") or [FULL])[0], bool(config.get("attention_bias"))
        norms = ("q_norm", "k_norm") if loader.has("q_norm.weight") else ()
        return Attention(
            loader,
            size,
            heads,
            rotary_table(config, heads.head_size, max_len, kind).to(self.kernels.device),
            input_size=2 * size,
            window=config["sliding_window"] if kind == SLIDING else 0,
            qkv_bias=bias,
            output_bias=bias,
            qk_norms=[self._norm(loader, name, heads.head_size) for name in norms],
        )

    def _load_vocabulary(self, loader: WeightLoader, decoder: Decoder) -> None:
        """The decoder's embedding and head serve where the checkpoint has none."""
        size, self.vocab_size, total = self.hidden_size, decoder.vocab_size, self.config["vocab_size"]
        known, alike = self.config.get("draft_vocab_size", total), size == decoder.hidden_size
        self.embedding, self.lm_head, self.token_ids = decoder.embedding, decoder.lm_head, None
        if loader.has("embed_tokens.weight") or not alike:
            self.embedding = self.kernels.matrix(loader.take_weight("embed_tokens.weight", total, size))
            self.values_read -= total * size
        if loader.has("lm_head.weight") or not alike or known != total:
            self.lm_head = ParallelLMHead(loader, loader.for_head().take_weight("lm_head.weight", known, size))
        else:
            self.values_read += total * size
        if known != total:  # d2t has what to add to each of its ids
            token_ids = torch.arange(known) + loader.take("d2t", known).long().cpu()
            if token_ids.min() < 0 or token_ids.max() >= total:
                raise StartupError(f"The EAGLE-3 head's d2t leads outside its {total} tokens; download it again.")
            self.token_ids = token_ids.to(self.kernels.device)
        loader.weights.discard("d2t")

    def combine(self, streams: list[Tensor]) -> Tensor:
        x = self.elementwise.join([columns_of(stream) for stream in streams])
        if self.joint_norm:
            x, _ = self.joint_norm.forward(x)
        if norms := self.stream_norms:
            size = streams[0].shape[1]
            x = self.elementwise.join(
                [Normalized(Columns(x, index * size, size), norm.weight, norm.eps) for index, norm in enumerate(norms)]
            )
        return self.kernels.linear(x, self.projection)

    def before_attention(self, batch: Batch) -> tuple[Tensor, Tensor]:
        embeds, _ = self.embedding_norm.forward(self.kernels.embed(self.embedding, batch))
        normalized, features = self.hidden_norm.forward(self.kernels.input_embeds(batch, self.hidden_size))
        both = self.elementwise.join([columns_of(embeds), columns_of(normalized)])
        return both, normalized if self.config["norm_before_residual"] else features

    def after_attention(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        x, residual = self.mlp_norm.forward(x, residual)
        normalized, total = self.final_norm.forward(self.mlp.forward(x, batch), residual)
        return normalized if self.config.get("norm_output") else total

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head.forward(hidden if self.config.get("norm_output") else self.final_norm.forward(hidden)[0])
        if (scale := self.config.get("logit_scale", 1)) != 1:
            logits *= scale
        if self.token_ids is not None:
            spread = logits.new_full((len(logits), self.config["vocab_size"]), _UNKNOWN_TOKEN_LOGIT)
            logits = spread.index_copy_(1, self.token_ids, logits)
        return logits[:, : self.vocab_size].contiguous()
