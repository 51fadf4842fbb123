"""Picks a checkpoint's implementation: the native decoder where it can run the model, and transformers' otherwise."""

from tercet.model import hf_config
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.kernels.base import Kernels
from tercet_worker.layers.rotary import SCALINGS, read_rope
from tercet_worker.models import layout
from tercet_worker.models.base import CausalModel
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.families import FAMILIES, FULL, SLIDING, Config
from tercet_worker.models.siglip import SiglipTower
from tercet_worker.models.weights import Weights

_LACKING = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config")


def _runs_own_code(config: Config, trust_remote_code: bool) -> bool:
    """Such a model often keeps the type of the one that it changes. Phi-3's is an old copy of transformers' own."""
    has_code = "AutoModelForCausalLM" in (config.get("auto_map") or {})
    return trust_remote_code and has_code and config.get("model_type") != "phi3"


def is_native(config: Config, trust_remote_code: bool = False) -> bool:
    if (family := FAMILIES.get(config.get("model_type", ""))) is None or _runs_own_code(config, trust_remote_code):
        return False
    config = family.complete(config)
    ropes = [read_rope(config, kind) for kind in (FULL, SLIDING)]
    return (
        family.text_type in (None, hf_config.text_type(config))
        and config.get(family.activation_key, family.activation) == family.activation
        and config.get("is_causal") is not False
        and not any(config.get(feature) for feature in _LACKING)
        and set(config.get("layer_types") or ()) <= {FULL, SLIDING}
        and all(rope["rope_type"] in SCALINGS for rope in ropes)
        and (family.partial_rotary or all(rope["partial_rotary_factor"] == 1 for rope in ropes))
    )


def build(
    options: EngineConfig, weights: Weights, kernels: Kernels, context_len: int, shard: ParallelGroup
) -> CausalModel:
    """For a native model, any `WeightSource` will do. A size that config.json lacks is a KeyError."""
    config = options.model.hf_config
    if is_native(config, options.model.trust_remote_code):
        family = FAMILIES[config["model_type"]]
        arch = layout.fit(family.describe(family.complete(config)), weights)
        decoder = Decoder(arch, weights, kernels, context_len, shard, int8=options.quantization == "int8")
        if spec := options.model.vision:
            decoder.vision = SiglipTower(spec, weights, kernels, decoder.hidden_size)
        return decoder
    if shard.size > 1:
        raise StartupError(
            f"This {config.get('model_type')} model runs through transformers, which Tercet cannot split; "
            "set --tensor-parallel-size to 1."
        )
    from tercet_worker.models.fallback import TransformersModel  # importing transformers takes seconds

    return TransformersModel(options, weights, kernels, context_len)


def head_shape(config: Config) -> tuple[int, int, int]:
    """Heads, key-value heads and head size. A guess, where a configuration names them in a way of its own."""
    if family := FAMILIES.get(config.get("model_type", "")):
        config = family.complete(config)

    def first(*keys: str) -> int | None:
        return next((value for key in keys if isinstance(value := config.get(key), int) and value > 0), None)

    heads = first("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads") or 8
    kv_heads = first("num_key_value_heads", "num_kv_heads", "n_head_kv") or (1 if config.get("multi_query") else heads)
    hidden_size = first("hidden_size", "n_embd", "d_model") or 64 * heads
    return heads, kv_heads, first("head_dim") or hidden_size // heads
