"""Mistral: Llama with a sliding window."""

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Mistral(Decoder):
    defaults = {"num_key_value_heads": 8, "sliding_window": 4096}

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        size, kind = self.hidden_size, self.layer_type(index, slides=True)
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            Attention(loader.under("self_attn"), size, self.heads, self.rotary[kind], window=self.window(kind)),
            self.build_norm(loader.under("post_attention_layernorm")),
            GatedMLP(loader.under("mlp"), size, self.config["intermediate_size"]),
        )
