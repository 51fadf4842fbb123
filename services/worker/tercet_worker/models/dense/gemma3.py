"""Gemma 3: sliding and full layers in turn, and norms after attention and the MLP as well as before.

Gemma scales its embeddings up. Here the residual stream is kept divided by that scale instead, so that the table can
serve as the head too. A norm of the stream gives the same result once its eps is divided by the scale's square, and
all that is added to the stream comes out of a norm, whose weights take the division.
"""

from tercet.model.config import ModelConfig
from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder


class Gemma3(Decoder):
    defaults = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    requires = {"hidden_activation": "gelu_pytorch_tanh"}

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        self.embedding_scale = self.stream_scale = self.with_defaults(model.hf_config)["hidden_size"] ** 0.5
        super().__init__(model, loader)

    def build_norm(self, loader: WeightLoader) -> RMSNorm:
        return RMSNorm(loader, self.hidden_size, self.eps / self.embedding_scale**2, offset=1.0)

    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        def output_norm(name: str) -> RMSNorm:
            return RMSNorm(loader.under(name), self.hidden_size, self.eps, offset=1.0, divisor=self.embedding_scale)

        return DecoderLayer(
            self.build_norm(loader.under("input_layernorm")),
            self.build_attention(loader.under("self_attn"), index),
            self.build_norm(loader.under("pre_feedforward_layernorm")),
            GatedMLP(loader.under("mlp"), self.hidden_size, self.config["intermediate_size"], "gelu_tanh"),
            output_norms=(output_norm("post_attention_layernorm"), output_norm("post_feedforward_layernorm")),
        )

    def build_attention(self, loader: WeightLoader, index: int) -> Attention:
        config, head_size = self.config, self.heads.head_size
        kind = self.layer_type(index, slides=(index + 1) % config["sliding_window_pattern"] != 0)
        return Attention(
            loader,
            self.hidden_size,
            self.heads,
            self.rotary[kind],
            window=self.window(kind),
            sees_ahead=True,
            scale=config["query_pre_attn_scalar"] ** -0.5,
            qkv_bias=config.get("attention_bias", False),
            output_bias=config.get("attention_bias", False),
            qk_norms=[RMSNorm(loader.under(name), head_size, self.eps, offset=1.0) for name in ("q_norm", "k_norm")],
        )
