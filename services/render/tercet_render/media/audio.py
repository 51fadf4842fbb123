"""Decodes a file's sound into mono samples at a model's rate."""

from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from tercet_render.media.containers import check_codec, open_container
from tercet_render.media.errors import BadMedia

Samples = NDArray[np.float32]

_RATES, _MAX_CHANNELS = range(1000, 768_001), 32
_MAX_BAD_PACKETS = 3  # players pass over a tag that looks like sound, and over a first or last frame that was cut
# Time goes by these, and a small file can have any number of each.
_PACKETS_PER_S, _MAX_CHANGES = 500, 64
_SAMPLES_PER_S, _LEAST_SAMPLES = 100_000, 1 << 26  # of all channels: the longest recording in stereo at 48 kHz
_GUESSED_DURATIONS = "mp3", "aac", "mpegts", "mpeg", "amr"  # FFmpeg may take them from the first frames' bit rate
_PIPED_SIZE = 0x7FFF0000  # a program that writes WAV to a pipe cannot know the size, and states 2 or 4 GiB
_SLACK_S = 0.25  # encoders pad a recording's ends


def decode(content: bytes, rate: int, max_seconds: float, limit: str) -> Iterator[Samples]:
    """A little at a time. `limit` says where `max_seconds` comes from."""
    too_long, count = f"the most is {max_seconds:g} ({limit})", 0
    with open_container(content, "audio") as container:
        if (stream := container.streams.best("audio")) is None:
            raise BadMedia("has no sound")
        assert isinstance(stream, av.AudioStream)
        check_codec(stream)
        if (stated := _stated_seconds(container, stream, content)) > max_seconds + _SLACK_S:
            raise BadMedia(f"lasts {stated:.1f} seconds; {too_long}")
        for samples in _resampled(_frames(container, stream, max_seconds), rate):
            if (count := count + len(samples)) > (max_seconds + _SLACK_S) * rate:
                raise BadMedia(f"lasts more than {max_seconds:g} seconds; {too_long}")
            yield samples
    if not count:
        raise BadMedia("has no sound")
    if count / rate < 0.9 * stated - 1:
        raise BadMedia(f"is cut off after {count / rate:.1f} of its {stated:.1f} seconds")


def _stated_seconds(container: InputContainer, stream: av.AudioStream, content: bytes) -> float:
    """0 if the file does not say."""
    name = container.format.name
    if name in _GUESSED_DURATIONS and not (name == "mp3" and stream.start_time):  # only a header states a delay
        return 0
    if content.startswith(b"RIFF") and len(content) < (size := int.from_bytes(content[4:8], "little")) < _PIPED_SIZE:
        return 8 * size / stream.bit_rate if stream.bit_rate else 0  # FFmpeg would go by what is left of the file
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _frames(container: InputContainer, stream: av.AudioStream, max_seconds: float) -> Iterator[av.AudioFrame]:
    num_bad, seconds, samples_left = 0, 0.0, max(_LEAST_SAMPLES, _SAMPLES_PER_S * max_seconds)
    for number, packet in enumerate(container.demux(stream)):
        if number > _PACKETS_PER_S * (seconds + 2):
            raise BadMedia(f"is damaged, or has more than {_PACKETS_PER_S} packets a second")
        try:
            for frame in stream.decode(packet):
                seconds += frame.samples / max(1, frame.rate)
                if (samples_left := samples_left - frame.samples * frame.layout.nb_channels) < 0:
                    raise BadMedia("has too many samples for its length; lower its rate or its channels")
                yield frame
        except av.InvalidDataError:
            if (num_bad := num_bad + 1) > _MAX_BAD_PACKETS:
                raise


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[Samples]:
    """Files that were joined may change their rate or channels on the way."""
    resampler, form, num_changes = av.AudioResampler(), None, -1
    for frame in frames:
        if (own := (frame.format.name, frame.layout.name, frame.rate)) != form:
            if frame.rate not in _RATES or frame.layout.nb_channels > _MAX_CHANNELS:
                raise BadMedia(
                    f"has {frame.layout.nb_channels} channels at {frame.rate} Hz; up to {_MAX_CHANNELS} channels are "
                    f"taken, at {_RATES[0]} to {_RATES[-1]} Hz"
                )
            if (num_changes := num_changes + 1) > _MAX_CHANGES:
                raise BadMedia(f"changes its rate or its channels more than {_MAX_CHANGES} times")
            yield from map(_mono, resampler.resample(None) if form else ())
            resampler, form = av.AudioResampler("flt", rate=rate), own
        frame.pts = None
        yield from map(_mono, resampler.resample(frame))
    yield from map(_mono, resampler.resample(None) if form else ())


def _mono(frame: av.AudioFrame) -> Samples:
    """The channels' mean, as transformers takes it."""
    samples: Samples = frame.to_ndarray().reshape(frame.samples, -1).mean(1, dtype=np.float32)
    if not (np.abs(samples) < 1e6).all():
        raise BadMedia("has samples that are huge or not numbers")
    return samples
