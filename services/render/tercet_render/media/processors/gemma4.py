"""Gemma 4 scales an image of any shape to a budget of tokens, and hears up to thirty seconds."""

import math

import numpy as np
from PIL import Image
from transformers.models.gemma4.feature_extraction_gemma4 import Gemma4AudioFeatureExtractor
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from tercet.model.media import GEMMA4_ROWS, MediaSpec
from tercet.model.media_items import MediaItem
from tercet_render.media.audio import Samples
from tercet_render.media.items import pixel_item
from tercet_render.media.options import FILTER, Options, one_of
from tercet_render.media.processors.base import AudioProcessor, Cost, ImageProcessor, Processed, Size
from tercet_render.tokenizers.base import Tokenizer


class Gemma4Images(ImageProcessor):
    rules = {"max_soft_tokens": one_of(*GEMMA4_ROWS), "resample": FILTER}
    defaults = {"max_soft_tokens": 280, "resample": Image.Resampling.BICUBIC}
    low_detail = {"max_soft_tokens": GEMMA4_ROWS[0]}

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self.set_row_token("image", 258880)
        self._frame = self.spelling("boi", 255999), self.spelling("eoi", 258882)
        self._patch_size, self._merge = spec.vision["patch_size"], spec.vision["pooling_kernel_size"]

    def cost(self, size: Size, options: Options) -> Cost:
        return Cost.of_scaling(size, *self._scaled(size, options))

    def process(self, image: Image.Image, options: Options) -> Processed:
        scaled, rows = self._scaled(image.size, options)
        item = pixel_item(self.kind, [image.resize(scaled, options["resample"])], rows)
        return Processed([item], (self.token * rows).join(self._frame))

    def _scaled(self, size: Size, options: Options) -> tuple[Size, int]:
        """With its rows."""
        max_patches = options["max_soft_tokens"] * self._merge**2
        height, width = get_aspect_ratio_preserving_size(size[1], size[0], self._patch_size, max_patches, self._merge)
        return (width, height), height * width // (self._patch_size * self._merge) ** 2


class Gemma4Audio(AudioProcessor):
    fixed = {"dither": 0}  # noise would give another answer each time

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self.set_row_token("audio", 258881)
        self._frame = self.spelling("boa", 256000), self.spelling("eoa", 258883)
        self._extractor = Gemma4AudioFeatureExtractor.from_dict(dict(self.saved))
        self.rate, self.max_samples = self._extractor.sampling_rate, 30 * self._extractor.sampling_rate

    def process(self, samples: Samples) -> Processed:
        extracted = self._extractor([samples], max_length=self.max_samples)
        features = np.asarray(extracted["input_features"][0], np.float32)[extracted["input_features_mask"][0]]
        item = MediaItem(self.kind, {"features": features}, math.ceil(len(features) / 4))
        return Processed([item], (self.token * item.num_rows).join(self._frame))
