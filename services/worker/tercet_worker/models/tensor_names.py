"""One name for each of a decoder's tensors, whichever class or release of transformers saved it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

EMBEDDINGS, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
MEDIA = "media"
"""The module that holds a wrapper's encoders."""

_WRAPPED = re.compile(r"(model\.)?language_model\.(model\.)?")
_BODY = (
    *("embed_tokens.", "layers.", "norm.", "embedding_norm.", "rotary_emb.", "embed_tokens_per_layer.", "per_layer_"),
    *("text_model.", "vision_model.", "connector."),
)
_MEDIA_PARTS = re.compile(r"(model\.)?(visual|(vision|audio)_tower|(multi_modal|mm)_projector|embed_(vision|audio))\.")
_OTHER_MEDIA_PARTS = re.compile(r"(model\.)?(vision_model\.|connector\.|image_newline$)")
_DRAFT_PARTS = re.compile(r"(model\.)?mtp\.")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_DRAFT_LAYER_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"
_COPIES = ".embed_tokens.weight", ".shared_head.head.weight", ".rotary_emb.inv_freq"  # of what the model has


class PredictionNames(NamedTuple):
    """The modules of a checkpoint's first multi-token prediction layer."""

    embedding_norm: str
    hidden_norm: str
    projection: str  # of those two, side by side
    final_norm: str
    layers: tuple[str, ...]  # to `build_layer`, they follow the model's last

    @classmethod
    def after_last_layer(cls, config: Mapping[str, Any]) -> Self:
        """As DeepSeek V3 has them."""
        layer = f"model.layers.{config['num_hidden_layers']}"
        return cls(f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", f"{layer}.shared_head.norm", (layer,))

    def own_name(self, saved: str) -> str | None:
        """Of a tensor in a file. None if it is no part of these modules."""
        name, modules = re.sub(r"^model\.(?=mtp\.)", "", canonical_name(saved)), (*self[:4], *self.layers)
        return name if name.startswith(tuple(f"{one}." for one in modules)) and not name.endswith(_COPIES) else None


def canonical_name(name: str) -> str:
    """As a plain language model has it: `model.layers.0...`, or `lm_head.weight`."""
    if wrapped := _WRAPPED.match(name):
        name = re.sub(r"^blocks\.", "layers.", name[wrapped.end() :])  # as transformers saves kimi_k25's
    return f"model.{name}" if name.startswith(_BODY) else name


def is_tower_tensor(name: str) -> bool:
    """Of an encoder that a wrapper keeps beside its language model."""
    return bool(_MEDIA_PARTS.match(name))


def media_name(name: str) -> str | None:
    """Under `MEDIA`, or None for a tensor of the decoder."""
    if not (_MEDIA_PARTS.match(name) or _OTHER_MEDIA_PARTS.match(name)):
        return None
    return f"{MEDIA}.{name.removeprefix('model.').replace('vision_tower.vision_model.', 'vision_tower.')}"


def is_audio_tensor(name: str) -> bool:
    return name.startswith((f"{MEDIA}.audio_tower.", f"{MEDIA}.embed_audio."))


def is_draft_tensor(name: str, config: Mapping[str, Any]) -> bool:
    """Of the layers that were trained to predict further tokens, which have a name of their own or follow the last."""
    if not (layer := _LAYER.match(name)):
        return bool(_DRAFT_PARTS.match(name))
    beyond: int = int(layer[1]) - config["num_hidden_layers"]
    return 0 <= beyond < max(config.get(key) or 0 for key in _DRAFT_LAYER_COUNTS)
