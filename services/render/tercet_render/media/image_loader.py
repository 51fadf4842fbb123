"""A request's images: each is read, decoded and tiled once, within every limit."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

from tercet.model.vision import VisionSpec
from tercet.runtime.errors import InvalidRequest, PromptTooLong, StartupError
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import PromptLimits
from tercet_render.media import decoding
from tercet_render.media.budget import MemoryBudget, return_freed_memory
from tercet_render.media.connector import MediaConnector, is_inline
from tercet_render.media.errors import BadImage
from tercet_render.media.idefics3 import Idefics3Processor
from tercet_render.messages import Chat, image_indices
from tercet_render.tokenizers.base import Tokenizer

_MAX_BYTES = 128 << 20  # of a request's files, and again of its tiles
_FETCH_SECONDS = 15  # for all of a request's images
# For all requests together.
_FETCHED_BUDGET_BYTES, _DECODING_BUDGET_BYTES = 256 << 20, 1 << 30
_ADVICE = "send fewer images, or lower size or do_image_splitting in mm_processor_kwargs"


@dataclass
class ImageBatch:
    """A request's images once they are tiled."""

    image_token: str
    image_token_id: int
    tiles: list[bytes] = field(default_factory=list)
    token_ids: list[list[int]] = field(default_factory=list)  # for each image: its rows, and the tokens around them

    def insert(self, token_ids: list[int], chat: Chat, limits: PromptLimits) -> list[int]:
        """Put the chat's images, in order, where the template wrote the image token."""
        indices, truncating = image_indices(chat.messages), limits.HasField("keep_tokens")
        if min(token_ids, default=0) < 0:
            raise _refusal("A request cannot have both images and prompt_embeds.")
        if (found := token_ids.count(self.image_token_id)) != len(indices):
            cause = "chat template or truncate_prompt_tokens" if truncating else "chat template"
            raise _refusal(f"The messages have {len(indices)} images, but the {cause} leaves places for {found}.")
        if not indices:
            return token_ids
        result: list[int] = []
        pending, end = iter(indices), 0
        for token_id in token_ids:
            if token_id == self.image_token_id:
                result += self.token_ids[next(pending)]
                end = len(result)
            else:
                result.append(token_id)
        needed = end if limits.keep_start else len(result) - token_ids.index(self.image_token_id)
        if truncating and needed > limits.keep_tokens:
            message = f"truncate_prompt_tokens would cut into an image; this prompt needs at least {needed}."
            raise InvalidRequest(message, param="truncate_prompt_tokens")
        return result


class ImageLoader:
    """Safe to share among threads."""

    def __init__(self, spec: VisionSpec, tokenizer: Tokenizer, settings: RenderSettings, max_images: int) -> None:
        self._spec, self._tokenizer, self._settings, self._limit = spec, tokenizer, settings, max_images
        self.token_id, (self._token,) = spec.image_token_id, tokenizer.pieces([spec.image_token_id])
        if tokenizer.encode(self._token) != [self.token_id]:
            raise StartupError(f"The tokenizer lacks the model's image token, {self.token_id}; check --tokenizer.")
        self._connector, self._processor = MediaConnector(settings), Idefics3Processor(spec, self._token)
        self._tile_bytes = 3 * spec.tile_size**2
        return_freed_memory()
        self._fetched, self._decoding = MemoryBudget(_FETCHED_BUDGET_BYTES), MemoryBudget(_DECODING_BUDGET_BYTES)
        try:
            self.options({})
        except InvalidRequest as error:
            raise StartupError(f"--mm-processor-kwargs is unusable: {error.message}") from None

    def options(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return self._processor.options({**self._settings.mm_processor_kwargs, **overrides})

    def load(
        self,
        requested: Sequence[tuple[str, Mapping[str, Any]]],
        prompts: Sequence[Sequence[int]],
        limits: PromptLimits,
        cancelled: threading.Event,
    ) -> ImageBatch:
        """Each URL comes with its options. `prompts` has the images that each shows. None is decoded until all fit."""
        if (count := max(map(len, prompts), default=0)) > self._limit:
            raise _refusal(f"A prompt has {count} images; the most is {self._limit} (--limit-mm-per-prompt).")
        counts, files, working_bytes = [1] * len(requested), [], 0
        self._check_limits(counts, prompts, limits)
        num_fetched = sum(not is_inline(url) for url, _ in requested)
        with self._fetched.reserve(min(num_fetched * self._settings.max_image_bytes, _MAX_BYTES), cancelled):
            deadline = time.monotonic() + _FETCH_SECONDS
            for index, (url, options) in enumerate(requested):
                with _naming_image(index, len(requested), prompts, cancelled):
                    files.append(self._connector.read(url, deadline))
                    header = decoding.read_header(files[-1], self._settings.max_image_pixels)
                counts[index] = self._processor.count(header.size, options)
                processing_bytes = self._processor.working_bytes(header.size, options)
                working_bytes = max(working_bytes, header.decoding_bytes, processing_bytes)
                if index and sum(map(len, files)) > _MAX_BYTES:
                    raise _refusal(f"The images' files have more than {_MAX_BYTES >> 20} MiB in all.")
                self._check_limits(counts, prompts, limits)

            batch = ImageBatch(self._token, self.token_id)
            # The tiles are copied into the reply, and again when that is sent.
            with self._decoding.reserve(working_bytes + 3 * sum(counts) * self._tile_bytes, cancelled):
                for index, (content, (_, options)) in enumerate(zip(files, requested, strict=True)):
                    with _naming_image(index, len(requested), prompts, cancelled):
                        processed = self._processor.process(decoding.decode(content), options)
                    batch.token_ids.append(self._token_ids(processed.text, len(batch.tiles)))
                    batch.tiles += processed.tiles
        return batch

    def _check_limits(self, counts: list[int], prompts: Sequence[Sequence[int]], limits: PromptLimits) -> None:
        if (total := sum(counts)) > (limit := _MAX_BYTES // self._tile_bytes):
            raise _refusal(f"The images make at least {total} tiles, and a request may have {limit}; {_ADVICE}.")
        tiles = max((sum(counts[index] for index in indices) for indices in prompts), default=0)
        if (rows := tiles * self._spec.rows_per_tile) >= limits.context_len:
            size = f"its images give at least {rows} tokens"
            raise PromptTooLong.of(limits.context_len, size, param="input_tokens", advice=_ADVICE)

    def _token_ids(self, text: str, first_tile: int) -> list[int]:
        token_ids: list[int] = []
        rows = self._spec.rows_per_tile
        next_id = -1 - first_tile * rows
        for token_id in self._tokenizer.encode(text):
            if token_id == self.token_id:
                token_ids += range(next_id, next_id - rows, -1)
                next_id -= rows
            else:
                token_ids.append(token_id)
        return token_ids


@contextlib.contextmanager
def _naming_image(
    index: int, count: int, prompts: Sequence[Sequence[int]], cancelled: threading.Event
) -> Iterator[None]:
    """A refusal says which image it is about, and in a batch the first conversation that shows it."""
    if cancelled.is_set():
        raise CancelledError
    try:
        yield
    except BadImage as error:
        name = "The image" if count == 1 else f"Of {count} different images, number {index + 1}"
        showing = [number for number, indices in enumerate(prompts) if index in indices]
        place = f"messages[{showing[0]}]: " if 0 < len(showing) < len(prompts) else ""
        raise _refusal(f"{place}{name} {error}.") from None


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="messages")
