"""Phi-3 and Phi-4: projections that are stored fused, and a sliding window in every layer or in none."""

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.rotary import FULL, SLIDING
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Phi3(Decoder):
    defaults = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    partial_rotary = True

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        size, window = self.hidden_size, self.window(SLIDING)
        rotary = self.rotary[SLIDING if window else FULL]
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            Attention(loader.under("self_attn"), size, self.heads, rotary, window=window, fused=True),
            self.build_norm(loader.under("post_attention_layernorm")),
            GatedMLP(
                loader.under("mlp"), size, self.config["intermediate_size"], modules=("gate_up_proj", "down_proj")
            ),
        )
