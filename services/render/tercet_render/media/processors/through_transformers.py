"""A model's own image processor from transformers, for an encoder that is transformers' too."""

from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from tercet.model.media import MediaSpec
from tercet.model.media_items import MediaItem
from tercet.runtime.errors import StartupError
from tercet_render.media.errors import BadMedia
from tercet_render.media.options import Options
from tercet_render.media.processors.base import Cost, ImageProcessor, Processed, Size
from tercet_render.tokenizers.base import Tokenizer

_MAX_ASPECT = 200  # it scales the shorter side first, and crops afterwards


class UnusableProcessor(StartupError):
    pass


class TransformersImages(ImageProcessor):
    fixed = {}

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer, folder: Path) -> None:
        super().__init__(spec, tokenizer)
        self.set_row_token("image", 32000)
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
            sample = self.process(Image.new("RGB", (64, 64)), {}).items[0]
        except Exception as error:
            raise UnusableProcessor(" ".join(f"{type(error).__name__}: {error}".split())[:300]) from None
        tiles = (
            max(map(np.prod, self.saved.get("image_grid_pinpoints") or [[0]]))
            // sample.tensors["pixel_values"].shape[-1] ** 2
        )
        self._max_bytes = int(12 * sample.tensors["pixel_values"].shape[-1] ** 2 * (1 + tiles))

    def cost(self, size: Size, options: Options) -> Cost:
        if (aspect := max(size) // min(size)) > _MAX_ASPECT:
            raise BadMedia(f"has {size[0]} x {size[1]} pixels; this model takes sides of up to {_MAX_ASPECT} to 1")
        return Cost(1, self._max_bytes, 20 * size[0] * size[1] + (8 + aspect) * self._max_bytes)

    def process(self, image: Image.Image, options: Options) -> Processed:
        output = dict(
            self._processor(images=[image], text=[self.token], return_tensors="np", input_data_format="channels_first")
        )
        rows = int(np.count_nonzero(output["input_ids"] == self.token_id))
        tensors = {"pixel_values": np.asarray(output["pixel_values"], np.float32)}
        if "image_sizes" in output:
            tensors["image_sizes"] = np.asarray(output["image_sizes"], np.int64)
        return Processed([MediaItem(self.kind, tensors, rows)], self.token * rows)
