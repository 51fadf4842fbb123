"""A request's images, videos and recordings: each is read, decoded and made into items once, within every limit."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from tercet.model.config import ModelConfig
from tercet.model.media import AUDIO, IMAGE, VIDEO, advising_text_alone
from tercet.runtime.errors import InvalidRequest, PromptTooLong, StartupError
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import MediaSource, PromptLimits
from tercet_render.media import audio, images, items
from tercet_render.media.batch import Expansion, MediaBatch
from tercet_render.media.budget import MemoryBudget, return_freed_memory
from tercet_render.media.connector import MediaConnector, is_inline
from tercet_render.media.errors import BadMedia
from tercet_render.media.options import Options, check_options
from tercet_render.media.processors import registry
from tercet_render.media.processors.base import AudioProcessor, Cost, ImageProcessor, Processed, VideoProcessor
from tercet_render.media.video import BYTES_PER_PIXEL, LONG_SECONDS, Scaling, Video
from tercet_render.tokenizers.base import Tokenizer

_PER_PROMPT = {IMAGE: 16, VIDEO: 4, AUDIO: 16}
_NOUNS = {IMAGE: "image", VIDEO: "video", AUDIO: "recording"}
_MAX_BYTES = 128 << 20  # of a request's files, and again of its items
_FETCH_SECONDS = 15  # for all of a request's files
# For all requests together.
_FETCHED_BUDGET_BYTES, _DECODING_BUDGET_BYTES = 256 << 20, 1 << 30
_AUDIO_COST = Cost(rows=1, item_bytes=2 << 20, working_bytes=64 << 20)
_ADVICE = "send fewer, or make them smaller with mm_processor_kwargs"


class _Opened(NamedTuple):
    """A file of which only the header has been read."""

    cost: Cost
    process: Callable[[], Processed]
    video_pixels: int = 0


class MediaLoader:
    """Safe to share among threads."""

    def __init__(self, model: ModelConfig, tokenizer: Tokenizer, settings: RenderSettings) -> None:
        self._tokenizer, self._settings, self._connector = tokenizer, settings, MediaConnector(settings)
        with advising_text_alone():
            self._processors = registry.load(model, tokenizer)
        self._per_prompt = _PER_PROMPT | settings.limit_mm_per_prompt
        return_freed_memory()
        self._fetched, self._decoding = MemoryBudget(_FETCHED_BUDGET_BYTES), MemoryBudget(_DECODING_BUDGET_BYTES)
        try:
            self.options({})
        except InvalidRequest as error:
            raise StartupError(f"--mm-processor-kwargs is unusable: {error.message}") from None

    @property
    def kinds(self) -> list[str]:
        return list(self._processors)

    def options(self, overrides: Mapping[str, Any], kinds: Collection[str] = ()) -> Options:
        """`kinds` are those that the request has."""
        rules = {kind: processor.rules for kind, processor in self._processors.items()}
        options = check_options({**self._settings.mm_processor_kwargs, **overrides}, list(rules.values()))
        if set(kinds) == {VIDEO} and VIDEO in rules and (idle := overrides.keys() - rules[VIDEO].keys()):
            message = f"mm_processor_kwargs.{min(idle)} is for images; a video takes {', '.join(sorted(rules[VIDEO]))}."
            raise InvalidRequest(message, param="mm_processor_kwargs")
        return options

    def load(
        self,
        sources: Sequence[MediaSource],
        options: Options,
        prompts: Sequence[Sequence[int]],
        limits: PromptLimits,
        cancelled: threading.Event,
    ) -> MediaBatch:
        """`prompts` has the sources that each shows. None is decoded until all fit."""
        self._check_counts(sources, prompts)
        markers = {kind: processor.marker for kind, processor in self._processors.items()}
        batch = MediaBatch(markers, frozenset(processor.token_id for processor in self._processors.values()))
        to_fetch = sum(self._connector.max_bytes(source.kind) for source in sources if not is_inline(source.url))
        with self._fetched.reserve(min(to_fetch, _MAX_BYTES), cancelled):
            deadline, opened, file_bytes = time.monotonic() + _FETCH_SECONDS, list[_Opened](), 0
            for index, source in enumerate(sources):
                with _naming(index, sources, prompts, cancelled):
                    content = self._connector.read(source.url, source.kind, deadline)
                    if (file_bytes := file_bytes + len(content)) > _MAX_BYTES and index:
                        raise _refusal(f"The request's media files have more than {_MAX_BYTES >> 20} MiB in all.")
                    opened.append(self._open(content, source, options, cancelled))
                self._check_costs(opened, prompts, limits)

            # The items are copied into the reply, and again when that is sent.
            needed = max(one.cost.working_bytes for one in opened) + 3 * sum(one.cost.item_bytes for one in opened)
            with self._decoding.reserve(needed, cancelled):
                for index, (source, one) in enumerate(zip(sources, opened, strict=True)):
                    with _naming(index, sources, prompts, cancelled):
                        self._add(batch, one.process(), self._processors[source.kind].token_id)
        return batch

    def _open(self, content: bytes, source: MediaSource, overrides: Options, cancelled: threading.Event) -> _Opened:
        processor = self._processors[source.kind]
        options = processor.options(overrides, low_detail=source.low_detail)
        if isinstance(processor, ImageProcessor):
            header = images.read_header(content, self._settings.max_image_pixels)
            cost = processor.cost(header.size, options).with_memory(header.decoding_bytes)
            return _Opened(cost, lambda: processor.process(images.decode(content), options))
        if isinstance(processor, VideoProcessor):
            return self._open_video(content, processor, options, cancelled)
        assert isinstance(processor, AudioProcessor)
        return _Opened(_AUDIO_COST, lambda: _process_audio(content, processor))

    def _open_video(
        self, content: bytes, processor: VideoProcessor, options: Options, cancelled: threading.Event
    ) -> _Opened:
        video, most = Video(content, self._settings.max_image_pixels), self._settings.max_video_frames
        if len(frames := processor.sample(info := video.info, options)) > most:
            raise BadMedia(f"would give {len(frames)} frames; the most is {most} (--max-video-frames), so lower fps")
        selection = video.select(frames)
        cost = processor.cost(info.size, len(frames), options).with_memory(
            BYTES_PER_PIXEL * info.size[0] * info.size[1]
        )

        def process() -> Processed:
            scaling = Scaling(lambda size: processor.frame_size(size, len(frames), options), options["resample"])
            decoded = video.decode(selection, cancelled, scaling if info.seconds > LONG_SECONDS else None)
            return processor.process(decoded, selection.seconds, info.seconds, options)

        return _Opened(cost, process, selection.pixels)

    def _check_counts(self, sources: Sequence[MediaSource], prompts: Sequence[Sequence[int]]) -> None:
        if lacking := {source.kind for source in sources}.difference(self._processors):
            raise _refusal(f"This model takes no {min(lacking)} input.")
        for indices in prompts:
            for kind, count in Counter(sources[index].kind for index in indices).items():
                if count > (most := self._per_prompt[kind]):
                    raise _refusal(f"A prompt has {count} {_NOUNS[kind]}s; the most is {most} (--limit-mm-per-prompt).")

    def _check_costs(self, opened: list[_Opened], prompts: Sequence[Sequence[int]], limits: PromptLimits) -> None:
        rows = (sum(opened[index].cost.rows for index in indices if index < len(opened)) for indices in prompts)
        if (total := sum(one.cost.item_bytes for one in opened)) > _MAX_BYTES:
            size = f"{total >> 20} MiB for the model, and a request may have {_MAX_BYTES >> 20}"
            raise _refusal(f"The media make at least {size}; {_ADVICE}.")
        if (most := max(rows, default=0)) >= limits.context_len:
            size = f"its media give at least {most} tokens"
            raise PromptTooLong.of(limits.context_len, size, param="input_tokens", advice=_ADVICE)
        if (pixels := sum(one.video_pixels for one in opened)) > self._settings.max_video_pixels:
            raise _refusal(
                f"Reaching the chosen video frames means decoding {pixels} pixels; the most is "
                f"{self._settings.max_video_pixels} (--max-video-pixels). Lower fps or num_frames in "
                "mm_processor_kwargs, or send a video that is shorter, smaller or has more key frames."
            )

    def _add(self, batch: MediaBatch, processed: Processed, token_id: int) -> None:
        first = batch.expansions[-1].rows.stop if batch.expansions else 0
        rows, token_ids = (
            range(first, first + sum(one.num_rows for one in processed.items)),
            self._tokenizer.encode(processed.text),
        )
        batch.expansions.append(
            Expansion(processed.text, rows, token_ids.index(token_id), token_ids[::-1].index(token_id))
        )
        batch.items += (items.to_proto(item, token_id) for item in processed.items)


def _process_audio(content: bytes, processor: AudioProcessor) -> Processed:
    pieces = audio.decode(content, processor.rate, processor.max_samples / processor.rate, "all that this model hears")
    processed = processor.process(np.concatenate(list(pieces))[: processor.max_samples])
    if not processed.items[0].num_rows:
        raise BadMedia("is too short to hear")
    return processed


@contextlib.contextmanager
def _naming(
    index: int, sources: Sequence[MediaSource], prompts: Sequence[Sequence[int]], cancelled: threading.Event
) -> Iterator[None]:
    """A refusal says which file it is about, and in a batch the first conversation that shows it."""
    if cancelled.is_set():
        raise CancelledError
    try:
        yield
    except BadMedia as error:
        kinds = [source.kind for source in sources]
        noun, count, number = _NOUNS[kinds[index]], kinds.count(kinds[index]), kinds[: index + 1].count(kinds[index])
        name = f"The {noun}" if count == 1 else f"Of {count} different {noun}s, number {number}"
        showing = [number for number, indices in enumerate(prompts) if index in indices]
        place = f"messages[{showing[0]}]: " if 0 < len(showing) < len(prompts) else ""
        raise _refusal(f"{place}{name} {error}.") from None


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="messages")
