"""Decides whether images are taken. Their libraries are imported only then, to start sooner."""

from typing import TYPE_CHECKING

from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tercet_render.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tercet_render.media.images import Images

_IMAGES_PER_PROMPT = 16


def load(model: ModelConfig, tokenizer: Tokenizer, settings: RenderSettings) -> "Images | None":
    for kind, limit in settings.limit_mm_per_prompt.items():
        if type(limit) is not int or limit < 0:
            raise StartupError(f'--limit-mm-per-prompt takes whole numbers, as in {{"image": 4}}; mend {kind!r}.')
        if limit and kind != "image":
            raise StartupError(f"Tercet takes no {kind} input; remove it from --limit-mm-per-prompt, or set it to 0.")
    most = settings.limit_mm_per_prompt.get("image", _IMAGES_PER_PROMPT)
    if not most or model.pooling or (spec := model.vision) is None:
        return None

    from tercet_render.media.images import Images

    return Images(spec, tokenizer, settings, most)
