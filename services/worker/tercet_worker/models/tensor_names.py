"""One name for each of a decoder's tensors, whichever class or release of transformers saved it."""

import re
from collections.abc import Mapping
from typing import Any

EMBEDDINGS, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"

_WRAPPED = re.compile(r"(model\.)?language_model\.(model\.)?")
_BODY = (
    *("embed_tokens.", "layers.", "norm.", "embedding_norm.", "rotary_emb.", "embed_tokens_per_layer.", "per_layer_"),
    *("text_model.", "vision_model.", "connector."),
)
_MEDIA_PARTS = re.compile(r"(model\.)?(visual|(vision|audio)_tower|(multi_modal|mm)_projector|embed_(vision|audio))\.")
_DRAFT_PARTS = re.compile(r"(model\.)?mtp\.")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_DRAFT_LAYER_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"


def canonical_name(name: str) -> str:
    """As a plain language model has it: `model.layers.0...`, or `lm_head.weight`."""
    if wrapped := _WRAPPED.match(name):
        name = re.sub(r"^blocks\.", "layers.", name[wrapped.end() :])  # as transformers saves kimi_k25's
    return f"model.{name}" if name.startswith(_BODY) else name


def is_vision_tensor(name: str) -> bool:
    """In a multimodal wrapper that is served for text alone."""
    return bool(_MEDIA_PARTS.match(name))


def is_draft_tensor(name: str, config: Mapping[str, Any]) -> bool:
    """Of the layers that were trained to predict further tokens, which have a name of their own or follow the last."""
    if not (layer := _LAYER.match(name)):
        return bool(_DRAFT_PARTS.match(name))
    beyond: int = int(layer[1]) - config["num_hidden_layers"]
    return 0 <= beyond < max(config.get(key) or 0 for key in _DRAFT_LAYER_COUNTS)
