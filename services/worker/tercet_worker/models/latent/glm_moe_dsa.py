"""GLM-5: DeepSeek V3.2, in which a layer may use the keys that an earlier layer's indexer chose."""

from functools import cached_property
from typing import Any

from tercet_worker.layers.latent_attention import Indexer
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.latent.deepseek_v32 import DeepseekV32
from tercet_worker.models.latent.settings import for_each_layer, invalid, whole_number

_LETTERS = {"F": "full", "S": "shared"}


class GlmMoeDsa(DeepseekV32):
    defaults = DeepseekV32.defaults | {
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
    }
    requires = DeepseekV32.requires | {"indexer_rope_interleave": True}

    @cached_property
    def has_indexer(self) -> list[bool]:
        """For each layer: from a list, or else from a pattern, or else from a period and an offset."""
        config: dict[str, Any] = {"index_topk_freq": 1, "index_skip_topk_offset": 2} | self.config
        if key := next((key for key in ("indexer_types", "index_topk_pattern") if config.get(key) is not None), None):
            if isinstance(config[key], str):
                config[key] = [_LETTERS.get(letter, letter) for letter in config[key]]
            kinds = for_each_layer(config, key, ("full", "shared"))
            if kinds[0] != "full":
                raise invalid(key, kinds, "begin with 'full', since the first layer has no choice to reuse")
            return [kind == "full" for kind in kinds]
        period = max(whole_number(config, "index_topk_freq", 0), 1)
        offset = whole_number(config, "index_skip_topk_offset", int(period > 1))
        return [max(index + 1 - offset, 0) % period == 0 for index in range(config["num_hidden_layers"])]

    def can_start_stage(self, index: int) -> bool:
        return self.has_indexer[index]

    def build_indexer(self, loader: WeightLoader, index: int) -> Indexer | None:
        if index >= self.config["num_hidden_layers"] or self.has_indexer[index]:  # a prediction layer has its own
            return super().build_indexer(loader, index)
        loader.weights.discard(*(name for name in loader.weights.names if name.startswith(loader.prefix)))
        return None
