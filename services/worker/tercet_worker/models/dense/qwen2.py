"""Qwen2 and 2.5: queries, keys and values have biases, and the later layers may have a sliding window."""

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Qwen2(Decoder):
    defaults = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        config, kind = self.config, FULL
        if config.get("use_sliding_window"):
            kind = self.layer_type(index, slides=index >= config["max_window_layers"])
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_attention(loader.under("self_attn"), kind),
            self.build_norm(loader.under("post_attention_layernorm")),
            GatedMLP(loader.under("mlp"), self.hidden_size, config["intermediate_size"]),
        )

    def build_attention(self, loader: WeightLoader, kind: str) -> Attention:
        size, rotary = self.hidden_size, self.rotary[kind]
        return Attention(loader, size, self.heads, rotary, window=self.window(kind), qkv_bias=True)
