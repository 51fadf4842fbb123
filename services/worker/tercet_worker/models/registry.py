"""Picks a checkpoint's implementation: its native family where that can run it, and transformers' otherwise."""

import logging
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tercet.model.config import ModelConfig
from tercet.model.hf_config import text_type
from tercet.runtime.errors import StartupError
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.weights import Checkpoint, WeightLoader
from tercet_worker.models import hybrid, latent, moe
from tercet_worker.models.base import CausalModel, PoolingModel
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.dense import (
    gemma3,
    gemma4,
    granite,
    llama,
    ministral3,
    mistral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    smollm3,
)
from tercet_worker.models.encoders import bert, distilbert, roberta
from tercet_worker.models.multimodal import idefics3, inputs, qwen3_vl, whisper
from tercet_worker.models.pooling import DecoderForPooling
from tercet_worker.models.tensor_names import canonical_name, media_name

_log = logging.getLogger(__name__)

# All three are by config.json's `model_type`.
DECODERS: dict[str, type[Decoder]] = {
    "gemma3_text": gemma3.Gemma3,
    "gemma4_text": gemma4.Gemma4,
    "granite": granite.Granite,
    "idefics3": idefics3.Idefics3,
    "llama": llama.Llama,
    "ministral3": ministral3.Ministral3,
    "mistral": mistral.Mistral,
    "olmo3": olmo3.Olmo3,
    "phi3": phi3.Phi3,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3_vl_moe_text": qwen3_vl.Qwen3VLMoe,
    "qwen3_vl_text": qwen3_vl.Qwen3VL,
    "smollm3": smollm3.SmolLM3,
    "smolvlm": idefics3.Idefics3,
}
DECODERS |= moe.FAMILIES | hybrid.FAMILIES | latent.FAMILIES
ENCODERS: dict[str, type[bert.Bert]] = {
    "bert": bert.Bert,
    "camembert": roberta.Roberta,
    "distilbert": distilbert.DistilBert,
    "roberta": roberta.Roberta,
    "xlm-roberta": roberta.Roberta,
}
WRAPPERS = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "kimi_k25": ("deepseek_v3",),
    "lfm2_vl": ("lfm2",),
    **dict.fromkeys(("llava", "llava_next", "vipllava"), ("llama", "mistral", "qwen2", "qwen3", "granite")),
    "mistral3": ("mistral", "ministral3"),
    "qwen2_audio": ("qwen2",),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_vl_moe": ("qwen3_vl_moe_text",),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}
"""Multimodal models, and the decoders that each may hold."""
_SAME_AS_OWN_CODE = "deepseek_v3", "kimi_k25", "minimax_m2", "nemotron_h", "phi3"
"""Types whose published checkpoints come with an old copy of transformers' code."""


def _decoder_family(hf_config: Mapping[str, Any]) -> type[Decoder] | None:
    model_type = hf_config.get("model_type", "")
    wrapped = text_type(hf_config)
    return DECODERS.get(wrapped if wrapped and wrapped in WRAPPERS.get(model_type, ()) else model_type)


def native_decoder(hf_config: Mapping[str, Any]) -> type[Decoder] | None:
    family = _decoder_family(hf_config)
    return family if family and family.supports(hf_config) else None


def _runs_own_code(model: ModelConfig) -> bool:
    """Such a model often keeps the type of the one that it changes."""
    classes = (model.hf_config.get("auto_map") or {}) if model.trust_remote_code else {}
    if model.pooling:
        return "AutoModel" in classes
    return "AutoModelForCausalLM" in classes and model.hf_config.get("model_type") not in _SAME_AS_OWN_CODE


def is_native(model: ModelConfig) -> bool:
    if _runs_own_code(model):
        return False
    if model.pooling and not model.pooling.causal:
        family = ENCODERS.get(model.hf_config.get("model_type", ""))
        return family is not None and family.supports(model.hf_config) and model.pooling.head != "vocabulary"
    return model.transcribes or native_decoder(model.hf_config) is not None


def build(model: ModelConfig, loader: WeightLoader) -> CausalModel | PoolingModel:
    """A size that config.json lacks is a KeyError."""
    model_type, own_code = model.hf_config.get("model_type", ""), _runs_own_code(model)
    causal = not model.pooling or model.pooling.causal
    if causal and own_code and _decoder_family(model.hf_config):
        _log.warning("Running the checkpoint's own code; without --trust-remote-code it gets the native %s", model_type)
    if causal and not own_code and (family := native_decoder(model.hf_config)):
        return _build_native(family, model, loader)
    if model.transcribes:
        return whisper.Whisper(model, loader)
    if model.pooling:
        return _build_unsplit_pooling(model, loader, model_type)
    return _build_fallback(model, loader, model_type)


def _build_native(family: type[Decoder], model: ModelConfig, loader: WeightLoader) -> CausalModel | PoolingModel:
    def own_name(saved: str) -> str | None:
        """A wrapper's tensors get a plain language model's names."""
        return (name if model.media else None) if (name := media_name(saved)) else canonical_name(saved)

    if isinstance(loader.weights, Checkpoint):
        loader.weights.rename(own_name)
    if model.pooling:
        return DecoderForPooling(family, model, loader)
    decoder = family(model, loader)
    decoder.media = inputs.load(decoder, model.media, loader) if model.media else None
    return decoder


def _foreign_setting(hf_config: Mapping[str, Any]) -> str | None:
    """The one key, if one is enough, that keeps a model from its native family."""
    if (family := _decoder_family(hf_config)) and not family.supports(hf_config):
        for key in hf_config:
            with suppress(LookupError, TypeError, StartupError):  # the family cannot do without that key
                if family.supports({other: value for other, value in hf_config.items() if other != key}):
                    return key
    return None


def _build_fallback(model: ModelConfig, loader: WeightLoader, model_type: str) -> CausalModel:
    if setting := _foreign_setting(model.hf_config):
        lacks = f"The native {model_type} cannot take {setting} as {reprlib.repr(model.hf_config[setting])}"
        _log.warning("%s, so it is left to transformers' modules", lacks)
    if loader.group.size > 1:
        raise StartupError(
            f"This {model_type} model runs through transformers, which Tercet cannot split; "
            "set --tensor-parallel-size to 1."
        )
    from tercet_worker.models.fallback.causal import TransformersForCausalLM  # importing transformers takes seconds
    from tercet_worker.models.fallback.modules import UnsupportedModel

    try:
        return TransformersForCausalLM(model, loader)
    except UnsupportedModel as error:
        if not setting:
            raise
        raise StartupError(f"{lacks}, and through transformers t{str(error)[1:]}") from None


def _build_unsplit_pooling(model: ModelConfig, loader: WeightLoader, model_type: str) -> PoolingModel:
    """A native encoder, or transformers' modules."""
    if loader.group.size > 1:
        raise StartupError(f"Tercet cannot split this {model_type} model for pooling; set --tensor-parallel-size to 1.")
    # transformers ignores this key, and would run such a model with the wrong positions.
    positions = model.hf_config.get("position_embedding_type") or "absolute"
    if model_type in ENCODERS and positions != "absolute" and not _runs_own_code(model):
        raise StartupError(
            f"The position_embedding_type {positions!r} is not supported; if the checkpoint has code of its own, "
            "read it, then pass --trust-remote-code."
        )
    if is_native(model):
        return ENCODERS[model_type](model, loader)
    from tercet_worker.models.fallback.pooling import TransformersForPooling  # importing transformers takes seconds

    return TransformersForPooling(model, loader)


def estimate_heads(hf_config: Mapping[str, Any]) -> Heads:
    """Without building the model. It may be wrong for one that names them in a way of its own."""
    config = family.with_defaults(hf_config) if (family := _decoder_family(hf_config)) else hf_config

    def first(*keys: str) -> int | None:
        return next((value for key in keys if isinstance(value := config.get(key), int) and value > 0), None)

    heads = first("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads") or 8
    kv_heads = first("num_key_value_heads", "num_kv_heads", "n_head_kv") or (1 if config.get("multi_query") else heads)
    hidden_size = first("hidden_size", "n_embd", "d_model") or 64 * heads
    return Heads(heads, kv_heads, first("head_dim") or hidden_size // heads)
