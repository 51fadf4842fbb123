"""What render and worker must agree on about a model that takes images, read from its files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet.model.checkpoint import read_optional_json

_MODEL_TYPES = ("idefics3", "smolvlm")
_TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


@dataclass(frozen=True)
class VisionSpec:
    tower: Mapping[str, Any]  # `vision_config`, with what it leaves out
    processor: Mapping[str, Any]  # the image processor's configuration
    image_token_id: int
    merge: int  # a square of patches, this many a side, makes one row

    @property
    def tile_size(self) -> int:
        return int(self.tower["image_size"])

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // int(self.tower["patch_size"])

    @property
    def rows_per_tile(self) -> int:
        return (self.patches_per_side // self.merge) ** 2


def describe(folder: Path, config: Mapping[str, Any]) -> VisionSpec | None:
    """None for a model that is served for text alone."""
    if config.get("model_type") not in _MODEL_TYPES:
        return None
    return VisionSpec(
        tower=_TOWER_DEFAULTS | (config.get("vision_config") or {}),
        processor=_processor_config(folder),
        image_token_id=config.get("image_token_id", 128257),
        merge=config.get("scale_factor", 2),
    )


def _processor_config(folder: Path) -> Mapping[str, Any]:
    """transformers 5 nests it in the file of the whole processor."""
    nested: dict[str, Any] | None = read_optional_json(folder / "processor_config.json").get("image_processor")
    return nested or read_optional_json(folder / "preprocessor_config.json")
