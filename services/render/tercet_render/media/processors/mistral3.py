"""Mistral 3 keeps an image's shape, and ends each line of its rows with a token."""

import math

from PIL import Image

from tercet.model.media import MediaSpec
from tercet_render.media.items import pixel_item
from tercet_render.media.options import FILTER, Options, edges
from tercet_render.media.processors.base import Cost, ImageProcessor, Processed, Size
from tercet_render.tokenizers.base import Tokenizer

_LINE_END, _IMAGE_END = "[IMG_BREAK]", "[IMG_END]"


class Mistral3Images(ImageProcessor):
    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self.set_row_token("image", 10)
        self._unit, largest = (
            spec.vision["patch_size"] * spec.config.get("spatial_merge_size", 2),
            spec.vision["image_size"],
        )
        self.rules = {"size": edges("longest_edge", most=largest), "resample": FILTER}
        self.defaults = {"size": {"longest_edge": largest}, "resample": Image.Resampling.BICUBIC}
        self.low_detail = {"size": {"longest_edge": min(512, largest)}}

    def cost(self, size: Size, options: Options) -> Cost:
        columns, lines = self._grid(size, options)
        return Cost.of_scaling(size, (columns * self._unit, lines * self._unit), columns * lines)

    def process(self, image: Image.Image, options: Options) -> Processed:
        columns, lines = self._grid(image.size, options)
        scaled = image.resize((columns * self._unit, lines * self._unit), options["resample"])
        text = _LINE_END.join([self.token * columns] * lines) + _IMAGE_END
        return Processed([pixel_item(self.kind, [scaled], columns * lines)], text)

    def _grid(self, size: Size, options: Options) -> Size:
        shrinkage = max(1, max(size) / options["size"]["longest_edge"])
        columns, lines = (max(1, math.ceil(math.floor(side / shrinkage) / self._unit)) for side in size)
        return columns, lines
