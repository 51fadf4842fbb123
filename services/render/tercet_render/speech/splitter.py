"""From an uploaded file to the windows that a worker takes."""

from collections.abc import Generator

import numpy as np

from tercet.model.config import ModelConfig
from tercet.model.media import AUDIO
from tercet.model.media_items import MediaItem
from tercet.runtime.errors import InvalidRequest, Unavailable
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import SplitRecordingRequest, SplitRecordingResponse
from tercet_render.defaults import generation_config
from tercet_render.media import audio, items
from tercet_render.media.budget import MemoryBudget, return_freed_memory
from tercet_render.media.errors import BadMedia
from tercet_render.media.log_mel import LogMel
from tercet_render.speech import windows
from tercet_render.speech.format import describe, required_token_id
from tercet_render.tokenizers.base import Tokenizer

_BUDGET_BYTES, _BYTES_PER_CALL = 1 << 30, 8 << 20
"""For all the recordings in progress. Each holds its file twice, and a few windows."""
_SILENCE = 3 / 32768
"""A window that never gets louder has only dither. Whisper would make words up for it."""
_CHARACTERS_PER_TOKEN = 32  # more than any text has on average


class RecordingSplitter:
    """Safe to share among threads."""

    def __init__(self, model: ModelConfig, tokenizer: Tokenizer, settings: RenderSettings) -> None:
        assert model.media
        self._tokenizer, self._settings, self._rows = tokenizer, settings, model.media.audio["max_source_positions"]
        self._log_mel = LogMel(model.media.processors[AUDIO], model.media.audio["num_mel_bins"], 2 * self._rows)
        self._earlier_id = required_token_id(tokenizer, "startofprev")
        self._max_earlier = max(
            1, (model.max_model_len - self._rows) // 2 - 1
        )  # the other half is for the window's text
        self.format = describe(tokenizer, generation_config(model, settings), model.vocab_size)
        self._budget = MemoryBudget(_BUDGET_BYTES)
        return_freed_memory()

    def split(self, request: SplitRecordingRequest) -> Generator[SplitRecordingResponse, None, None]:
        if len(content := request.file) > (most := self._settings.max_media_bytes):
            raise InvalidRequest(f"The file has more than {most} bytes (--max-media-bytes).", param="file")
        earlier, rate, end = self._earlier_token_ids(request.prompt), self._log_mel.rate, 0
        with self._budget.reserve_now(2 * len(content) + _BYTES_PER_CALL) as fits:
            if not fits:
                raise Unavailable("The render service holds too many recordings already.")
            pieces = audio.decode(content, rate, self._settings.max_audio_seconds, "--max-audio-seconds")
            try:
                for number, samples in enumerate(windows.split(pieces, rate, self._log_mel.window_samples)):
                    start, end = end, end + len(samples)
                    if number >= request.first_window:
                        window = SplitRecordingResponse(start=start / rate, end=end / rate, earlier_token_ids=earlier)
                        if np.abs(samples).max() > _SILENCE:
                            item = MediaItem(AUDIO, {"features": self._log_mel.features(samples)}, self._rows)
                            window.item.CopyFrom(items.to_proto(item, 0))
                        yield window
            except BadMedia as error:
                raise InvalidRequest(f"The file {error}.", param="file") from None

    def _earlier_token_ids(self, prompt: str) -> list[int]:
        if not (text := prompt.strip()[-_CHARACTERS_PER_TOKEN * self._max_earlier :]):
            return []
        return [self._earlier_id, *self._tokenizer.encode_literally(f" {text}").token_ids[-self._max_earlier :]]
