"""DeepSeek V3.2: V3 with an indexer, which chooses the keys that each token attends to."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tercet_worker.layers.latent_attention import ChosenKeys, Indexer, LatentAttention, Rotation
from tercet_worker.layers.rotary import FULL
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.latent.deepseek_v3 import DeepseekV3
from tercet_worker.models.latent.settings import latent_sizes, whole_number


class DeepseekV32(DeepseekV3):
    defaults = DeepseekV3.defaults | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
    requires = DeepseekV3.requires | {"rope_interleave": True, "indexer_rope_interleave": False}
    layer_types = ("indexed_attention", "deepseek_sparse_attention")

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        config = super().with_defaults(hf_config)
        if config.get("num_experts") is not None:
            config["n_routed_experts"] = config["num_experts"]
        whole_number(config, "q_lora_rank")  # the indexer reads the compressed queries
        return config

    @cached_property
    def chosen(self) -> ChosenKeys:
        return ChosenKeys()

    def build_attention(self, loader: WeightLoader, index: int, **sparse: Any) -> LatentAttention:
        indexer = self.build_indexer(loader.under("indexer"), index)
        return super().build_attention(loader, index, indexer=indexer, chosen=self.chosen)

    def build_indexer(self, loader: WeightLoader, index: int) -> Indexer | None:
        sizes, rotation = (
            latent_sizes(self.config),
            Rotation(self.rotary[FULL], self.requires["indexer_rope_interleave"]),
        )
        num_heads, top_k = (whole_number(self.config, key) for key in ("index_n_heads", "index_topk"))
        head_size = whole_number(self.config, "index_head_dim", sizes.qk_rope_head_dim)
        return Indexer(loader, sizes, num_heads, head_size, top_k, rotation)
