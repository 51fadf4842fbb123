"""Idefics3 and SmolVLM cut an image into square tiles. A video's frame is one tile."""

import math
from collections.abc import Iterator, Sequence
from datetime import timedelta

import numpy as np
from num2words import num2words
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)

from tercet.model.media import MediaSpec
from tercet.model.media_items import MediaItem
from tercet_render.media.items import pixel_item
from tercet_render.media.options import FILTER, SAMPLING, SWITCH, Options, edges
from tercet_render.media.processors.base import Cost, ImageProcessor, Processed, Processor, Size, VideoProcessor
from tercet_render.media.video import LONG_SECONDS, VideoInfo
from tercet_render.tokenizers.base import Tokenizer

_LONGEST_EDGE = 4096  # the processor scales no further, whatever `size` says
_SEPARATOR = "<fake_token_around_image>"
_SIZE = edges("longest_edge", most=_LONGEST_EDGE)


class _Tiles(Processor):
    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self.set_row_token("image", 128257)
        self.side = spec.vision["image_size"]
        self.rows = (self.side // spec.vision["patch_size"] // spec.config.get("scale_factor", 2)) ** 2
        self.whole = f"{_SEPARATOR}<global-img>{self.token * self.rows}{_SEPARATOR}"

    @staticmethod
    def scaled(image: Image.Image, options: Options) -> Image.Image:
        shape = np.broadcast_to(0, (image.height, image.width))
        height, width = get_resize_output_image_size(shape, options["size"]["longest_edge"])
        return image.resize((width, height), options["resample"])


class Idefics3Images(_Tiles, ImageProcessor):
    rules = {"do_image_splitting": SWITCH, "do_resize": SWITCH, "resample": FILTER, "size": _SIZE}
    low_detail = {"do_image_splitting": False}

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self._processor = Idefics3ImageProcessorPil()
        self.rules = {**self.rules, "max_image_size": edges("longest_edge", least=self.side, most=self.side)}
        size, resample = {"longest_edge": 4 * self.side}, Image.Resampling.LANCZOS
        self.defaults = {"do_image_splitting": True, "do_resize": True, "resample": resample, "size": size}

    def cost(self, size: Size, options: Options) -> Cost:
        pixels, count = size[0] * size[1], self._count_tiles(size, options)
        scaled = options["size"]["longest_edge"] ** 2 if options["do_resize"] else pixels
        return Cost(count * self.rows, 3 * count * self.side**2, 8 * pixels + 24 * max(scaled, count * self.side**2))

    def _count_tiles(self, size: Size, options: Options) -> int:
        """The processor's own count takes no notice of `do_resize`."""
        if not options["do_image_splitting"]:
            return 1
        short, long = sorted(size)
        if options["do_resize"]:
            edge = min(options["size"]["longest_edge"], _LONGEST_EDGE)
            short, long = short * edge // long, edge
            short = min(max(short + short % 2, 1), long)
        along = math.ceil(long / self.side)
        across = math.ceil(along * self.side * short // long / self.side)
        return 1 if along == 1 else int(along * across + 1)

    def process(self, image: Image.Image, options: Options) -> Processed:
        # The processor would copy the whole image three times on its way to its first resizing, which is this one.
        if options["do_resize"]:
            image = self.scaled(image, options)
        elif not options["do_image_splitting"]:
            image = image.resize((self.side, self.side), options["resample"])
        output = self._processor(
            [image],
            **{key: options[key] for key in ("do_image_splitting", "resample", "size")},
            max_image_size={"longest_edge": self.side},
            **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_pad"), False),
            return_row_col_info=True,
            input_data_format="channels_first",  # or it guesses, wrongly for an image that is 1 or 3 pixels wide
        )
        rows, columns, tile = output["rows"][0][0], output["cols"][0][0], self.token * self.rows
        lines = [
            "".join(f"{_SEPARATOR}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        tiles = [
            MediaItem(self.kind, {"pixels": one.transpose(1, 2, 0)[None]}, self.rows)
            for one in output["pixel_values"][0]
        ]
        return Processed(tiles, "".join([*lines, "\n" if lines else "", self.whole]))


class SmolVLMVideos(_Tiles, VideoProcessor):
    rules = {**SAMPLING, "resample": FILTER, "size": _SIZE}

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self.marker = self.marker._replace(as_text=True)  # the published template passes over a video's part
        self.defaults = {
            "resample": Image.Resampling.LANCZOS,
            "size": {"longest_edge": 4 * 364},
            "fps": 1,
            "num_frames": 64,
        }
        if sampling := self.saved.get("video_sampling"):
            # As in transformers, a `size` beside it wins over its own `video_size`.
            own = {"fps": sampling["fps"], "num_frames": sampling["max_frames"]}
            self.saved = {"size": sampling["video_size"], **self.saved, **own}

    def sample(self, info: VideoInfo, options: Options) -> Sequence[int]:
        """Evenly, and in a long video without its first and last second."""
        count = max(1, min(round(options["fps"] * info.seconds), options["num_frames"]))
        first, last = 0, info.num_frames - 1
        if info.seconds - 2 > options["num_frames"] * options["fps"] and int(info.fps) < int(
            info.num_frames - info.fps
        ):
            first, last = int(info.fps), min(last, int(info.num_frames - info.fps))
        frames: list[int] = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        return frames

    def frame_size(self, size: Size, num_frames: int, options: Options) -> Size:
        return self.side, self.side

    def cost(self, size: Size, num_frames: int, options: Options) -> Cost:
        edge = min(options["size"]["longest_edge"], _LONGEST_EDGE)
        working_bytes = Cost.of_scaling(size, (edge, edge), 0).working_bytes
        return Cost(num_frames * self.rows, 3 * num_frames * self.side**2, working_bytes)

    def process(self, frames: Iterator[Image.Image], times: list[float], seconds: float, options: Options) -> Processed:
        if seconds <= LONG_SECONDS:
            frames = (self.scaled(frame, options) for frame in frames)
        tiles = (frame.resize((self.side, self.side), options["resample"]) for frame in frames)
        # The model was trained on these very words.
        length = f"{num2words(len(times))} frames from a {timedelta(seconds=int(seconds))} [H:MM:SS] video"
        shown = (f"\nFrame from {int(time // 60):02d}:{int(time % 60):02d}:{self.whole}" for time in times)
        text = f"You are provided the following series of {length}.\n{''.join(shown)}\n\n"
        return Processed([pixel_item(self.kind, [tile], self.rows) for tile in tiles], text)
