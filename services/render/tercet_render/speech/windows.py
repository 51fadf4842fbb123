"""Cuts a recording where it is quietest. No window then depends on another's text, so they can run side by side."""

from collections.abc import Iterable, Iterator

import numpy as np

from tercet_render.media.audio import Samples

_STEPS_PER_S = 100
_PAUSE_STEPS = 40
"""Loudness is averaged over about the pause between two sentences, so that such a pause wins over one between words."""
_MARGIN_STEPS = 50  # a model that sees no silence after the last words takes them for unfinished, and leaves them out


def split(pieces: Iterable[Samples], rate: int, window: int) -> Iterator[Samples]:
    """Into stretches of at most `window` samples. Unless the recording is shorter, none is below a third of that."""
    held, count, third = list[Samples](), 0, window // 3
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        while count >= window + third:
            samples = np.concatenate(held)
            cut = _quietest(samples, rate, 2 * third, window - rate * _MARGIN_STEPS // _STEPS_PER_S)
            yield samples[:cut]
            held, count = [samples[cut:]], count - cut
    samples = np.concatenate(held)
    if count > window:
        yield samples[: (cut := _quietest(samples, rate, third, count - third))]
        samples = samples[cut:]
    yield samples


def _quietest(samples: Samples, rate: int, earliest: int, latest: int) -> int:
    step = rate // _STEPS_PER_S
    stretch = samples[earliest : earliest + (latest - earliest) // step * step].astype(np.float64)
    loudness = np.sqrt(np.square(stretch).reshape(-1, step).mean(1))
    # The middle counts most, so that a cut goes between the words that are either side of a short pause.
    averaged = np.convolve(loudness, np.hanning(_PAUSE_STEPS + 1), "valid")
    return earliest + (len(averaged) - 1 - int(averaged[::-1].argmin()) + _PAUSE_STEPS // 2) * step
