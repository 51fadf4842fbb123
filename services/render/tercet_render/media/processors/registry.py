"""Each family's processors. A module is imported only if it is used, to start sooner."""

import logging
from importlib import import_module

from tercet.model.config import ModelConfig
from tercet.model.media import AUDIO, IMAGE, THROUGH_TRANSFORMERS, VIDEO
from tercet_render.media.processors.base import Processor
from tercet_render.tokenizers.base import Tokenizer

_log = logging.getLogger(__name__)
_CLASSES = {
    "gemma3": {IMAGE: "Gemma3Images"},
    "gemma4": {IMAGE: "Gemma4Images", AUDIO: "Gemma4Audio"},
    "idefics3": {IMAGE: "Idefics3Images", VIDEO: "SmolVLMVideos"},
    "mistral3": {IMAGE: "Mistral3Images"},
    "qwen2_audio": {AUDIO: "Qwen2Audio"},
    "qwen3_vl": {IMAGE: "Qwen3Images", VIDEO: "Qwen3Videos"},
}
"""By the family, which is the module's name too."""


def load(model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Processor]:
    """By kind."""
    spec = model.media
    assert spec is not None
    if spec.family != THROUGH_TRANSFORMERS:
        module = import_module(f"{__package__}.{spec.family}")
        return {kind: getattr(module, _CLASSES[spec.family][kind])(spec, tokenizer) for kind in spec.kinds}

    from tercet_render.media.processors.through_transformers import TransformersImages, UnusableProcessor

    try:
        return {IMAGE: TransformersImages(spec, tokenizer, model.folder)}
    except UnusableProcessor as error:
        _log.warning("The model is served for text alone, since its processor does not run without torch (%s)", error)
        return {}
