"""How Idefics3 and SmolVLM cut an image into tiles, and frame them in a prompt."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)

from tercet.model.vision import VisionSpec
from tercet.runtime.errors import InvalidRequest, quoted

_FIELD = "mm_processor_kwargs"
_KEYS = ("do_image_splitting", "do_resize", "max_image_size", "resample", "size")
_LONGEST_EDGE = 4096  # the processor scales no further, whatever `size` says
_SEPARATOR = "<fake_token_around_image>"


class ProcessedImage(NamedTuple):
    tiles: list[bytes]
    text: str  # for the prompt, with one image token for each tile


class Idefics3Processor:
    def __init__(self, spec: VisionSpec, image_token: str) -> None:
        self._tile_size, self._image_token = spec.tile_size, image_token
        self._processor = Idefics3ImageProcessorPil()
        self._defaults = {
            "do_image_splitting": True,
            "do_resize": True,
            "resample": Image.Resampling.LANCZOS,
            "size": {"longest_edge": 4 * spec.tile_size},
            **{key: spec.processor[key] for key in _KEYS if spec.processor.get(key) is not None},
            "max_image_size": {"longest_edge": spec.tile_size},
        }

    def options(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The model's resizing keys, with these in their place."""
        for key, value in overrides.items():
            if key not in _KEYS:
                raise InvalidRequest(f"{_FIELD} cannot set {quoted(key)}; it takes {', '.join(_KEYS)}.", param=_FIELD)
            if required := self._requirement(key, value):
                raise InvalidRequest(f"{_FIELD}.{key} must be {required}.", param=_FIELD)
        return self._defaults | dict(overrides)

    def _requirement(self, key: str, value: Any) -> str | None:
        """What the value should be, or None if it is that."""
        if key.startswith("do_"):
            return None if isinstance(value, bool) else "true or false"
        if key == "resample":
            return None if type(value) is int and 0 <= value <= 5 else "one of Pillow's filters, from 0 to 5"
        edge = value.get("longest_edge") if isinstance(value, dict) and len(value) == 1 else None
        if key == "size":
            fits = type(edge) is int and 1 <= edge <= _LONGEST_EDGE
            return None if fits else f'{{"longest_edge": N}}, with N from 1 to {_LONGEST_EDGE}'
        fits = type(edge) is int and edge == self._tile_size
        return None if fits else f'{{"longest_edge": {self._tile_size}}}, the size that this model\'s tiles have'

    def count(self, size: tuple[int, int], options: Mapping[str, Any]) -> int:
        """How many tiles `process` will make. The processor's own count takes no notice of `do_resize`."""
        if not options["do_image_splitting"]:
            return 1
        short, long = sorted(size)
        if options["do_resize"]:
            edge = min(options["size"]["longest_edge"], _LONGEST_EDGE)
            short, long = short * edge // long, edge
            short = min(max(short + short % 2, 1), long)
        along = math.ceil(long / self._tile_size)
        across = math.ceil(along * self._tile_size * short // long / self._tile_size)
        return 1 if along == 1 else along * across + 1

    def working_bytes(self, size: tuple[int, int], options: Mapping[str, Any]) -> int:
        """The most memory that `process` takes, the image included."""
        pixels = size[0] * size[1]
        scaled = options["size"]["longest_edge"] ** 2 if options["do_resize"] else pixels
        return 8 * pixels + 24 * max(scaled, self.count(size, options) * self._tile_size**2)

    def process(self, image: Image.Image, options: Mapping[str, Any]) -> ProcessedImage:
        # The processor would copy the whole image three times on its way to its first resizing, which is this one.
        if options["do_resize"]:
            shape = np.broadcast_to(0, (image.height, image.width))
            height, width = get_resize_output_image_size(shape, options["size"]["longest_edge"])
            image = image.resize((width, height), options["resample"])
        elif not options["do_image_splitting"]:
            image = image.resize((self._tile_size, self._tile_size), options["resample"])
        output = self._processor(
            [image],
            **{**options, "do_resize": False},
            do_rescale=False,  # the worker normalizes, so that a quarter of the bytes travel
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
            input_data_format="channels_first",  # or it guesses, wrongly for an image that is 1 or 3 pixels wide
        )
        rows, columns = output["rows"][0][0], output["cols"][0][0]
        lines = [
            "".join(f"{_SEPARATOR}<row_{row + 1}_col_{column + 1}>{self._image_token}" for column in range(columns))
            + "\n"
            for row in range(rows)
        ]
        whole = f"{_SEPARATOR}<global-img>{self._image_token}{_SEPARATOR}"
        tiles = [tile.transpose(1, 2, 0).tobytes() for tile in output["pixel_values"][0]]
        return ProcessedImage(tiles, "".join([*lines, "\n" if lines else "", whole]))
