"""Llama 2 and 3, and the many models that share their architecture."""

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Llama(Decoder):
    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        size, config = self.hidden_size, self.config
        bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            Attention(loader.under("self_attn"), size, self.heads, self.rotary[FULL], qkv_bias=bias, output_bias=bias),
            self.build_norm(loader.under("post_attention_layernorm")),
            GatedMLP(loader.under("mlp"), size, config["intermediate_size"], bias=mlp_bias),
        )
