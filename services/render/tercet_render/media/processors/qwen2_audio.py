"""Qwen2-Audio hears one of Whisper's windows, and has rows only for the part that is not padding."""

import numpy as np

from tercet.model.media import MediaSpec
from tercet.model.media_items import MediaItem
from tercet_render.media.audio import Samples
from tercet_render.media.log_mel import LogMel
from tercet_render.media.processors.base import AudioProcessor, Processed
from tercet_render.messages import MediaMarker
from tercet_render.tokenizers.base import Tokenizer


class Qwen2Audio(AudioProcessor):
    fixed = {"dither": 0}

    def __init__(self, spec: MediaSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self.set_row_token("audio", 151646)
        self.marker = MediaMarker(self.token, "<|audio_bos|>", "<|audio_eos|>")
        self._log_mel = LogMel(self.saved, spec.audio["num_mel_bins"], 2 * spec.audio["max_source_positions"])
        self.rate, self.max_samples = self._log_mel.rate, self._log_mel.window_samples

    def process(self, samples: Samples) -> Processed:
        frames = -(-len(samples) // self._log_mel.hop)
        features, length = self._log_mel.features(samples), np.array([frames], np.int64)
        item = MediaItem(self.kind, {"features": features, "length": length}, (frames + 1) // 4)
        return Processed([item], f"{self.marker.before}{self.token * item.num_rows}{self.marker.after}")
