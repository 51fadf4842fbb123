"""Decides whether images are taken. Their libraries are imported only then, to start sooner."""

from typing import TYPE_CHECKING

from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tercet_render.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from tercet_render.media.image_loader import ImageLoader

_IMAGES_PER_PROMPT = 16


def load(model: ModelConfig, tokenizer: Tokenizer, settings: RenderSettings) -> "ImageLoader | None":
    for kind, limit in settings.limit_mm_per_prompt.items():
        if type(limit) is not int or limit < 0:
            raise StartupError(f'--limit-mm-per-prompt takes whole numbers, as in {{"image": 4}}; mend {kind!r}.')
        if limit and kind != "image":
            raise StartupError(f"Tercet takes no {kind} input; remove it from --limit-mm-per-prompt, or set it to 0.")
    max_images = settings.limit_mm_per_prompt.get("image", _IMAGES_PER_PROMPT)
    if not max_images or model.pooling or (spec := model.vision) is None:
        return None

    from tercet_render.media.image_loader import ImageLoader

    return ImageLoader(spec, tokenizer, settings, max_images)
