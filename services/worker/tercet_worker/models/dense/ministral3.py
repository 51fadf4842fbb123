"""Ministral 3: Mistral, whose queries grow a little with each original context's length that lies before them."""

import torch
from torch import Tensor

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.rotary import FULL, SLIDING, read_rope
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Ministral3(Decoder):
    defaults = {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    default_rope = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
    _query_scales: Tensor | None = None

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        size, rotary, window, scales = self.hidden_size, self.rotary[FULL], self.window(SLIDING), self.query_scales()
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            Attention(loader.under("self_attn"), size, self.heads, rotary, window=window, query_scales=scales),
            self.build_norm(loader.under("post_attention_layernorm")),
            GatedMLP(loader.under("mlp"), size, self.config["intermediate_size"]),
        )

    def query_scales(self) -> Tensor | None:
        """One table for all the layers, or None if it would hold only ones."""
        rope = read_rope(self.config)
        beta, original = rope.get("llama_4_scaling_beta"), rope["original_max_position_embeddings"]
        if self._query_scales is None and beta and self.max_model_len > original:
            contexts = torch.arange(self.max_model_len) // original
            self._query_scales = (1 + beta * contexts.double().log1p()).float().to(self.kernels.device)
        return self._query_scales
