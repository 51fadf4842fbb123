"""Qwen3: Qwen2 with a norm on each query head and key head, in place of the biases."""

from tercet_worker.layers.attention import Attention
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.dense.qwen2 import Qwen2


class Qwen3(Qwen2):
    defaults = Qwen2.defaults | {"head_dim": 128}

    def build_attention(self, loader: WeightLoader, kind: str) -> Attention:
        bias = self.config.get("attention_bias", False)
        return Attention(
            loader,
            self.hidden_size,
            self.heads,
            self.rotary[kind],
            window=self.window(kind),
            qkv_bias=bias,
            output_bias=bias,
            qk_norms=[RMSNorm(loader.under(name), self.heads.head_size, self.eps) for name in ("q_norm", "k_norm")],
        )
