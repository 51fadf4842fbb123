"""Finds a video's frames without decoding any, and then decodes only what leads to the chosen ones."""

import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from tercet_render.media.containers import check_codec, open_container
from tercet_render.media.errors import BadMedia

_MAX_FRAMES = 1 << 19
_MIN_FRAME_PIXELS = 1 << 18
"""A frame takes some time to decode however small it is, so it counts as this many pixels at least."""
_EXACT_PIXELS = 1 << 29
"""Beyond about a second's decoding, a key frame may stand in for a chosen frame."""
LONG_SECONDS = 1800
"""Beyond this, time counts for more than having the very frames and pixels that transformers would."""
BYTES_PER_PIXEL = 48
"""For the decoder's reference frames, and for two frames on their way to RGB."""
_DECODING_THREADS = 2
_FILTERS = "POINT", "LANCZOS", "BILINEAR", "BICUBIC", "AREA", "BILINEAR"
_ATTACHED_PICTURE = av.stream.Disposition.attached_pic


class VideoInfo(NamedTuple):
    size: tuple[int, int]  # the width and height before any rotation
    num_frames: int
    fps: float

    @property
    def seconds(self) -> float:
        return self.num_frames / self.fps


class Scaling(NamedTuple):
    """By FFmpeg, on the way to RGB. It is several times as fast as Pillow's, and a few levels off."""

    size_of: Callable[[tuple[int, int]], tuple[int, int]]  # from an upright frame's own
    resample: int  # Pillow's number for a filter


class _Span(NamedTuple):
    """Packets to decode, by their order in the file, from a key frame on; and the times of the frames wanted."""

    first: int
    last: int
    times: list[int]


@dataclass(frozen=True)
class Selection:
    seconds: list[float]  # of each chosen frame, from the video's start
    pixels: int  # that have to be decoded
    spans: list[_Span]


class Video:
    """Frames are numbered in the order in which they are shown."""

    def __init__(self, content: bytes, max_pixels: int) -> None:
        self._content, self._max_pixels = content, max_pixels
        with open_container(content, "video", max_pixels) as container:
            stream = _stream(container)
            size, tick, rate, stated = (
                (stream.width, stream.height),
                stream.time_base,
                stream.average_rate,
                stream.frames,
            )
            if size[0] * size[1] > max_pixels or not min(size):
                has = (
                    f"has frames of {size[0]} x {size[1]} pixels"
                    if min(size)
                    else "is damaged, or its frames are too large"
                )
                raise BadMedia(f"{has}; the most is {max_pixels} (--max-image-pixels)")
            times, is_key, is_shown = _index(container, stream)
            stated = stated if "mp4" in container.format.name else 0  # the others count frames that were left out
            lone_duration = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
        if not (tick and is_key.any()):
            raise BadMedia("has no frame that can be decoded")
        keys = np.flatnonzero(is_key)
        self._keys = keys[np.argsort(times[keys], kind="stable")]  # packets, as are those of `_order`
        shown = np.flatnonzero(is_shown & (times >= times[self._keys[0]]))
        self._times, self._order = times, shown[np.argsort(times[shown], kind="stable")]
        if not len(shown) or (len(times) < stated and is_shown.all() and len(times) < 0.9 * stated):
            raise BadMedia("is damaged or cut off")
        self._seconds = (times[self._order] - times[self._order[0]]) * float(tick)
        self.info = VideoInfo(size, len(shown), _frame_rate(self._seconds, float(rate or 0)))
        if "matroska" in container.format.name and self.info.seconds < 0.5 * lone_duration - 10:
            raise BadMedia("is damaged or cut off")

    def select(self, frames: Sequence[int]) -> Selection:
        """`frames` ascend."""
        exact = self._selection(np.asarray(frames))
        if exact.pixels <= _EXACT_PIXELS or len(frames) < 2:
            return exact
        # A key frame is taken if it lies nearer to this choice than to any other, so they stay apart and in order.
        wanted, keys = np.asarray(frames), np.flatnonzero(np.isin(self._order, self._keys))
        if not len(keys):
            return exact
        nearest = keys[np.searchsorted((keys[1:] + keys[:-1]) / 2, wanted)]
        if self.info.seconds > LONG_SECONDS and 2 * len(np.unique(nearest)) >= len(wanted):
            return self._selection(nearest)
        return self._selection(np.where(np.abs(nearest - wanted) < np.diff(wanted).min() / 2, nearest, wanted))

    def decode(
        self, selection: Selection, cancelled: threading.Event, scaling: Scaling | None = None
    ) -> Iterator[Image.Image]:
        """Each chosen frame, upright and in RGB."""
        most_pixels = max(_MIN_FRAME_PIXELS, 4 * self.info.size[0] * self.info.size[1])  # frames may grow on the way
        with open_container(self._content, "video", self._max_pixels, again=True) as container:
            stream, reformatter = _stream(container), VideoReformatter()
            decoder, packets = stream.codec_context, self._numbered_packets(container, stream, selection)
            decoder.options = {"max_pixels": str(min(self._max_pixels, most_pixels))}
            decoder.thread_count, decoder.thread_type = _DECODING_THREADS, "AUTO"

            def frames_of(span: _Span) -> Iterator[av.VideoFrame]:
                for number, packet in packets:
                    if cancelled.is_set():
                        raise CancelledError
                    if number >= span.first:
                        packet.pts = int(self._times[number])
                        yield from decoder.decode(packet)
                    if number == span.last:
                        break
                yield from decoder.decode(None)
                decoder.flush_buffers()

            with ThreadPoolExecutor(1) as converter:  # one frame is converted while the next is decoded
                pending = deque[Future[Image.Image]]()
                for span in selection.spans:
                    for frame in _chosen(frames_of(span), span.times):
                        pending.append(converter.submit(_upright, frame, reformatter, scaling))
                        if len(pending) > 1:
                            yield pending.popleft().result()
                yield from (one.result() for one in pending)

    def _numbered_packets(
        self, container: InputContainer, stream: av.VideoStream, selection: Selection
    ) -> Iterator[tuple[int, "av.Packet[av.VideoStream]"]]:
        keys = sorted(self._keys.tolist())
        if (
            any(span.first != span.last for span in selection.spans)
            or not np.isin([span.first for span in selection.spans], keys).all()
        ):
            return enumerate(_packets(container, stream))
        stream.discard = av.stream.Discard.nonkey  # some containers then read no others
        return zip(keys, (packet for packet in _packets(container, stream) if packet.is_keyframe), strict=False)

    def _selection(self, frames: NDArray[np.int64]) -> Selection:
        packets, spans = self._order[frames], list[_Span]()
        starts = self._keys[np.searchsorted(self._times[self._keys], self._times[packets], "right") - 1]
        for start, packet in zip(starts.tolist(), packets.tolist(), strict=True):
            first, last, times = min(start, packet), packet, [int(self._times[packet])]
            while spans and first <= spans[-1].last:
                before = spans.pop()
                first, last, times = min(first, before.first), max(last, before.last), before.times + times
            spans.append(_Span(first, last, times))
        # As in transformers, a frame's time follows from its number, unless the rate is uneven.
        even, true = frames / self.info.fps, self._seconds[frames]
        seconds = even if np.abs(even - true).max() < 1 / self.info.fps else true
        per_frame = max(_MIN_FRAME_PIXELS, self.info.size[0] * self.info.size[1])
        return Selection(seconds.tolist(), per_frame * sum(last + 1 - first for first, last, _ in spans), spans)


def _upright(frame: av.VideoFrame, reformatter: VideoReformatter, scaling: Scaling | None) -> Image.Image:
    quarters, size, resample = round(frame.rotation / 90) % 4, (frame.width, frame.height), None
    if scaling:
        size = scaling.size_of(size[::-1])[::-1] if quarters % 2 else scaling.size_of(size)
        resample = _FILTERS[scaling.resample]
    [plane] = reformatter.reformat(frame, *size, "rgb24", interpolation=resample).planes
    image = Image.frombytes("RGB", size, memoryview(plane), "raw", "RGB", plane.line_size)
    turn = {1: Image.Transpose.ROTATE_90, 2: Image.Transpose.ROTATE_180, 3: Image.Transpose.ROTATE_270}
    return image.transpose(turn[quarters]) if quarters else image


def _stream(container: InputContainer) -> av.VideoStream:
    if not (streams := [one for one in container.streams.video if not one.disposition & _ATTACHED_PICTURE]):
        raise BadMedia("has no moving picture")
    check_codec(streams[0])
    return streams[0]


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator["av.Packet[av.VideoStream]"]:
    for other in container.streams:
        if other.index != stream.index:
            other.discard = av.stream.Discard.all
    return (packet for packet in container.demux(stream) if packet.size)


def _index(
    container: InputContainer, stream: av.VideoStream
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.bool_]]:
    """For each packet: its frame's time, whether decoding can start there, and whether an edit has left it in."""
    too_many = BadMedia(f"has more than {_MAX_FRAMES} frames")
    if stream.frames > _MAX_FRAMES:
        raise too_many
    times, is_key, is_shown = array("q"), bytearray(), bytearray()
    for packet in _packets(container, stream):
        if len(times) == _MAX_FRAMES:
            raise too_many
        if (time := packet.pts) is None and (time := packet.dts) is None:
            time = times[-1] + (packet.duration or 1) if times else 0
        times.append(time)
        is_key.append(packet.is_keyframe)
        is_shown.append(not packet.is_discard)
    return np.array(times, np.int64), np.array(is_key, bool), np.array(is_shown, bool)


def _frame_rate(seconds: NDArray[np.float64], stated: float) -> float:
    """A browser's recording states none, or that of its clock."""
    found = (len(seconds) - 1) / float(seconds[-1]) if seconds[-1] > 0 else stated or 1.0
    return stated if 0.9 * found < stated < 1.1 * found else found


def _chosen(frames: Iterator[av.VideoFrame], times: list[int]) -> Iterator[av.VideoFrame]:
    """For each time, the first frame that is shown from then on. Some packets only update the decoder."""
    pending, last = times[::-1], None
    for last in frames:
        if last.is_corrupt:
            raise BadMedia("is damaged or cut off")
        while pending and last.pts is not None and last.pts >= pending[-1]:
            pending.pop()
            yield last
    if last is None:
        raise BadMedia("is damaged or cut off")
    yield from [last] * len(pending)
