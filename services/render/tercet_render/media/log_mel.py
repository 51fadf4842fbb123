"""Whisper's features. Without torch, transformers' own extractor goes frame by frame, and takes ten times as long."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank

from tercet_render.media.audio import Samples


class LogMel:
    def __init__(self, settings: Mapping[str, Any], num_bins: int, num_frames: int) -> None:
        """A window is padded to `num_frames`."""
        self.rate, self.hop, self._size = (
            settings.get("sampling_rate", 16000),
            settings.get("hop_length", 160),
            settings.get("n_fft", 400),
        )
        self.window_samples, self._taper = num_frames * self.hop, np.hanning(self._size + 1)[:-1].astype(np.float32)
        filters = mel_filter_bank(1 + self._size // 2, num_bins, 0.0, 8000.0, self.rate, "slaney", "slaney").T
        self._filters = [(np.flatnonzero(one), one[one != 0, None].astype(np.float32)) for one in filters]

    def features(self, samples: Samples) -> NDArray[np.float32]:
        """`[frames, bins]`"""
        padded = np.pad(np.pad(samples, (0, self.window_samples - len(samples))), self._size // 2, "reflect")
        spectrum = np.fft.rfft(sliding_window_view(padded, self._size)[:: self.hop][:-1] * self._taper)
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
        # Each filter covers a few frequencies. A matrix product would wake BLAS's threads, which then spin.
        levels = np.log10(np.maximum([(power[own] * weights).sum(0) for own, weights in self._filters], 1e-10))
        return np.ascontiguousarray(((np.maximum(levels, levels.max() - 8) + 4) / 4).T, np.float32)
