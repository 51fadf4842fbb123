"""One name for each of a decoder's tensors, whichever class or release of transformers saved it."""

import re

EMBEDDINGS, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"

_WRAPPED = re.compile(r"(model\.)?language_model\.(model\.)?")
_BODY = ("embed_tokens.", "layers.", "norm.", "rotary_emb.", "text_model.", "vision_model.", "connector.")
_IMAGE_PARTS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def canonical_name(name: str) -> str:
    """As a plain language model has it: `model.layers.0...`, or `lm_head.weight`."""
    if wrapped := _WRAPPED.match(name):
        name = name[wrapped.end() :]
    return f"model.{name}" if name.startswith(_BODY) else name


def is_vision_tensor(name: str) -> bool:
    """In a multimodal wrapper that is served for text alone."""
    return bool(_IMAGE_PARTS.match(name))
