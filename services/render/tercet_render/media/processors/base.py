"""What the loader needs of a family's processors. There is one for each kind of media."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from PIL import Image

from tercet.model.media import MediaSpec
from tercet.model.media_items import MediaItem
from tercet.runtime.errors import StartupError
from tercet_render.media.audio import Samples
from tercet_render.media.options import Options, Rule
from tercet_render.media.video import VideoInfo
from tercet_render.messages import MediaMarker
from tercet_render.tokenizers.base import Tokenizer

Size = tuple[int, int]
"""A width and a height."""


class Cost(NamedTuple):
    """As far as a file's header tells."""

    rows: int
    item_bytes: int
    working_bytes: int  # the most memory that it takes at one time, besides the items

    @classmethod
    def of_scaling(cls, size: Size, scaled: Size, rows: int, copies: int = 1) -> Self:
        """Pillow has four bytes for a pixel, and scales one side at a time."""
        pixels = scaled[0] * scaled[1]
        return cls(rows, 3 * pixels * copies, 4 * size[0] * size[1] + 4 * max(scaled) * max(size) + 10 * pixels)

    def with_memory(self, decoding_bytes: int) -> Self:
        return self._replace(working_bytes=max(self.working_bytes, decoding_bytes))


class Processed(NamedTuple):
    items: list[MediaItem]
    text: str  # for the prompt, with `Processor.token` for each of their rows


class Processor:
    kind: str
    marker: MediaMarker
    token: str
    token_id: int
    rules: Mapping[str, Rule] = {}
    """The keys that a request may set."""
    defaults: Options = {}
    """What transformers assumes for a key that the model's files lack."""
    low_detail: Options = {}
    fixed: Options = {"do_resize": True, "do_center_crop": False}
    """Files that say otherwise are refused, unless the key is among `rules`."""

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        self.spec, self.saved, self._tokenizer = spec, spec.processors[self.kind], tokenizer
        for key, value in self.fixed.items():
            if key not in self.rules and self.saved.get(key, value) != value:
                raise StartupError(
                    f"The model's {self.kind} processor sets {key}, which Tercet cannot apply; "
                    f"to serve without {self.kind} input, set --limit-mm-per-prompt '{{\"{self.kind}\": 0}}'."
                )

    def options(self, overrides: Options, *, low_detail: bool = False) -> Options:
        own = {key: value for key, value in overrides.items() if key in self.rules}
        return {**self.defaults, **self.saved, **own, **(self.low_detail if low_detail else {})}

    def spelling(self, name: str, default_id: int) -> str:
        """Of the token that config.json names."""
        token_id = self.spec.token_id(name, default_id)
        [token] = self._tokenizer.pieces([token_id])
        if not token or self._tokenizer.encode(token) != [token_id]:
            raise StartupError(f"The tokenizer lacks the model's {name} token, {token_id}; check --tokenizer.")
        return token

    def set_row_token(self, name: str, default_id: int) -> None:
        self.token, self.token_id = self.spelling(name, default_id), self.spec.token_id(name, default_id)
        self.marker = MediaMarker(self.token)


class ImageProcessor(Processor, ABC):
    kind = "image"

    @abstractmethod
    def cost(self, size: Size, options: Options) -> Cost: ...

    @abstractmethod
    def process(self, image: Image.Image, options: Options) -> Processed: ...


class VideoProcessor(Processor, ABC):
    kind = "video"

    @abstractmethod
    def sample(self, info: VideoInfo, options: Options) -> Sequence[int]:
        """The numbers of the frames to show, ascending."""

    @abstractmethod
    def frame_size(self, size: Size, num_frames: int, options: Options) -> Size:
        """What frames end up as. Those of a long video reach `process` in that size."""

    @abstractmethod
    def cost(self, size: Size, num_frames: int, options: Options) -> Cost: ...

    @abstractmethod
    def process(self, frames: Iterator[Image.Image], times: list[float], seconds: float, options: Options) -> Processed:
        """`times` has each frame's, and `seconds` is the whole video's length."""


class AudioProcessor(Processor, ABC):
    kind = "audio"
    rate: int
    max_samples: int

    @abstractmethod
    def process(self, samples: Samples) -> Processed: ...
