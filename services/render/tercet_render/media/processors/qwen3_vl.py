"""Qwen3-VL and Qwen3.5 keep an image's shape, and take a video's frames two at a time, each pair after its time."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from PIL import Image

from tercet.model.media import MAX_QWEN_ROWS, MediaSpec
from tercet.model.media_items import MediaItem
from tercet_render.media.errors import BadMedia
from tercet_render.media.items import pixel_item
from tercet_render.media.options import FILTER, SAMPLING, SWITCH, Options, edges, whole_number
from tercet_render.media.processors.base import Cost, ImageProcessor, Processed, Processor, Size, VideoProcessor
from tercet_render.media.video import VideoInfo
from tercet_render.messages import MediaMarker
from tercet_render.tokenizers.base import Tokenizer

_MAX_ASPECT = 200
_PIXELS = whole_number(1, 1 << 30)
_SIZE = edges("shortest_edge", "longest_edge", most=1 << 30)  # despite their names, they count pixels
_LOW_DETAIL_PIXELS = 512 * 512


class _Grids(Processor):
    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self.set_row_token(self.kind, 151655 if self.kind == "image" else 151656)
        self.marker = MediaMarker(
            self.token, self.spelling("vision_start", 151652), self.spelling("vision_end", 151653)
        )
        self.unit = spec.vision["patch_size"] * spec.vision["spatial_merge_size"]

    def options(self, overrides: Options, *, low_detail: bool = False) -> Options:
        """Its `size` has both bounds, whichever way each was given."""
        size: dict[str, int] = {}
        for source in (self.defaults, self.saved, overrides):
            size |= source.get("size", {})
            for edge, key in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
                size |= {edge: source[key]} if key in source and key in self.rules else {}
        if low_detail:
            size = {edge: min(pixels, _LOW_DETAIL_PIXELS) for edge, pixels in size.items() if pixels}
        return {**super().options(overrides), "size": size}

    def fitted(self, size: Size, least: float, most: float) -> Size:
        """Whole units a side, with a number of pixels between the two and nearly the same shape."""
        if max(size) / min(size) > _MAX_ASPECT:
            raise BadMedia(f"has {size[0]} x {size[1]} pixels; this model takes sides of up to {_MAX_ASPECT} to 1")
        units = [round(side / self.unit) for side in size]
        if (pixels := math.prod(units) * self.unit**2) > most:
            units = [max(1, math.floor(side / math.sqrt(math.prod(size) / most) / self.unit)) for side in size]
        elif pixels < least:
            units = [math.ceil(side * math.sqrt(least / math.prod(size)) / self.unit) for side in size]
        if math.prod(units) > MAX_QWEN_ROWS:
            raise BadMedia(f"would make {math.prod(units)} tokens at once; the most is {MAX_QWEN_ROWS}, so lower size")
        return units[0] * self.unit, units[1] * self.unit

    def item(self, frames: list[Image.Image]) -> MediaItem:
        columns, lines = (side // self.unit for side in frames[0].size)
        return pixel_item(self.kind, frames, lines * columns, columns)

    def framed(self, item: MediaItem) -> str:
        return f"{self.marker.before}{self.token * item.num_rows}{self.marker.after}"


class Qwen3Images(_Grids, ImageProcessor):
    rules = {"size": _SIZE, "min_pixels": _PIXELS, "max_pixels": _PIXELS, "resample": FILTER}
    defaults = {
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
        "resample": Image.Resampling.BICUBIC,
    }

    def cost(self, size: Size, options: Options) -> Cost:
        scaled = self._scaled(size, options)
        return Cost.of_scaling(size, scaled, math.prod(scaled) // self.unit**2)

    def process(self, image: Image.Image, options: Options) -> Processed:
        item = self.item([image.resize(self._scaled(image.size, options), options["resample"])])
        return Processed([item], self.framed(item))

    def _scaled(self, size: Size, options: Options) -> Size:
        return self.fitted(size, options["size"]["shortest_edge"], options["size"]["longest_edge"])


class Qwen3Videos(_Grids, VideoProcessor):
    rules = {
        **SAMPLING,
        **dict.fromkeys(("min_frames", "max_frames", "max_video_tokens"), whole_number(1, 1 << 16)),
        "size": _SIZE,
        "resample": FILTER,
        "cap_pixels_per_frame": SWITCH,
    }
    defaults = {
        "size": {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32},
        "resample": Image.Resampling.BICUBIC,
        "fps": 2,
        "min_frames": 4,
        "max_frames": 768,
        "max_video_tokens": 768,
    }

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self._group = spec.vision["temporal_patch_size"]

    def options(self, overrides: Options, *, low_detail: bool = False) -> Options:
        """With `fps`, `num_frames` is only the most, as in vLLM."""
        options = dict(super().options(overrides, low_detail=low_detail))
        if "fps" in overrides and (most := options.pop("num_frames", None)):
            options["max_frames"] = min(most, options["max_frames"])
        return options

    def sample(self, info: VideoInfo, options: Options) -> Sequence[int]:
        by_rate = min(max(int(info.seconds * options["fps"]), options["min_frames"]), options["max_frames"])
        count = options.get("num_frames") or min(by_rate, info.num_frames)
        frames: list[int] = np.linspace(0, info.num_frames - 1, count).round().astype(int).tolist()
        return frames

    def cost(self, size: Size, num_frames: int, options: Options) -> Cost:
        scaled, groups = self.frame_size(size, num_frames, options), -(-num_frames // self._group)
        return Cost.of_scaling(size, scaled, groups * math.prod(scaled) // self.unit**2, groups * self._group)

    def process(self, frames: Iterator[Image.Image], times: list[float], seconds: float, options: Options) -> Processed:
        items, texts, scaled = [], [], None
        for first in range(0, len(times), self._group):
            group = []
            for frame in islice(frames, self._group):
                scaled = scaled or self.frame_size(frame.size, len(times), options)
                group.append(frame.resize(scaled, options["resample"]))
            items.append(item := self.item(group + group[-1:] * (self._group - len(group))))
            texts.append(f"<{(times[first] + times[first + len(group) - 1]) / 2:.1f} seconds>{self.framed(item)}")
        return Processed(items, "".join(texts))

    def frame_size(self, size: Size, num_frames: int, options: Options) -> Size:
        """The bounds are on all the frames together."""
        least, most = options["size"]["shortest_edge"], options["size"]["longest_edge"]
        if options.get("cap_pixels_per_frame"):
            most = num_frames * max(
                min(options["max_video_tokens"] * self.unit**2, most // num_frames), int(least * 1.05)
            )
        if (growth := self.unit / min(size)) > 1:
            size = int(size[0] * growth), int(size[1] * growth)
        padded = num_frames + -num_frames % self._group
        return self.fitted(size, least / padded, most / padded)
