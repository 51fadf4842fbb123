"""SmolLM3: Llama in which some layers have no rotary positions, and those may have a sliding window."""

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class SmolLM3(Decoder):
    defaults = {"num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": True}

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        size, config, bias = self.hidden_size, self.config, self.config.get("attention_bias", False)
        listed = config.get("no_rope_layers")  # despite its name, 1 is a layer that has them
        turns = listed[index] if listed else (index + 1) % config["no_rope_layer_interval"]
        window = self.window(self.layer_type(index, slides=config.get("use_sliding_window", False) and not turns))
        rotary = self.rotary[FULL] if turns else None
        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            Attention(
                loader.under("self_attn"), size, self.heads, rotary, window=window, qkv_bias=bias, output_bias=bias
            ),
            self.build_norm(loader.under("post_attention_layernorm")),
            GatedMLP(loader.under("mlp"), size, config["intermediate_size"], bias=config.get("mlp_bias", False)),
        )
