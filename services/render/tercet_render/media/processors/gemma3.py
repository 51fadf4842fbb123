"""Gemma 3 squeezes an image into a square. With pan and scan, parts of a long image follow it, each as a square too."""

import numpy as np
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from tercet.model.media import MediaSpec
from tercet_render.media.items import pixel_item
from tercet_render.media.options import FILTER, SWITCH, Options, Rule, whole_number
from tercet_render.media.processors.base import Cost, ImageProcessor, Processed, Size
from tercet_render.messages import MediaMarker
from tercet_render.tokenizers.base import Tokenizer

_CROPPING = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3Images(ImageProcessor):
    rules = {
        "do_pan_and_scan": SWITCH,
        "pan_and_scan_min_crop_size": whole_number(1, 65535),
        "pan_and_scan_max_num_crops": whole_number(1, 64),
        "pan_and_scan_min_ratio_to_activate": Rule(lambda value: type(value) in (int, float), "a number"),
        "resample": FILTER,
    }
    defaults = {"do_pan_and_scan": False, "resample": Image.Resampling.BILINEAR, **_CROPPING}
    low_detail = {"do_pan_and_scan": False}

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self.set_row_token("image", 262144)
        self.marker, self._processor = MediaMarker(self.spelling("boi", 255999)), Gemma3ImageProcessorPil()
        self._square, self._rows = (spec.vision["image_size"],) * 2, spec.config.get("mm_tokens_per_image", 256)
        self._text = f"\n\n{self.marker.text}{self.token * self._rows}{self.spelling('eoi', 256000)}\n\n"

    def cost(self, size: Size, options: Options) -> Cost:
        count = 1 + len(self._crops(np.broadcast_to(np.uint8(0), (3, size[1], size[0])), options))
        return Cost.of_scaling(size, self._square, count * self._rows, count).with_memory(
            16 * size[0] * size[1] * (count > 1)
        )

    def process(self, image: Image.Image, options: Options) -> Processed:
        crops = self._crops(np.asarray(image).transpose(2, 0, 1), options) if options["do_pan_and_scan"] else []
        views = [image, *(Image.fromarray(crop.transpose(1, 2, 0)) for crop in crops)]
        items = [pixel_item(self.kind, [view.resize(self._square, options["resample"])], self._rows) for view in views]
        if not crops:
            return Processed(items, self._text)
        # The model was trained on these very words.
        opening = f"Here is the original image {self._text} and here are some crops to help you see better "
        return Processed(items, opening + " ".join([self._text] * len(crops)))

    def _crops(self, channels: np.ndarray, options: Options) -> list[np.ndarray]:
        if not options["do_pan_and_scan"]:
            return []
        return list(self._processor.pan_and_scan(channels, **{key: options[key] for key in _CROPPING}))
