import io
import threading
from concurrent.futures import CancelledError
from fractions import Fraction

import av
import numpy as np
import pytest

from tercet.model.fetch import fetch_folder
from tercet.model.prompts import public_token_ids
from tercet.runtime.errors import InvalidRequest
from tercet_render.media import video
from tercet_render.media.errors import BadMedia
from tests.support import reference_processor
from tests.support.media_families import FAMILIES
from tests.support.media_requests import open_renderer, render
from tests.support.pictures import encoded, noise
from tests.support.recordings import (
    VIDEO_MODEL,
    audio_file,
    long_video,
    moving_square,
    tone,
    video_file,
    with_huge_index,
)

FRAMES = list(moving_square(60))
ENCODINGS = {
    "h264": {"g": 12, "bf": 3},
    "h264 with open groups": {"x264-params": "open-gop=1:keyint=12:bframes=3:scenecut=0"},
    "hevc": {"container": "mov", "codec": "libx265", "x265-params": "keyint=12:log-level=none"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "g": 12},
    "vp8": {"container": "webm", "codec": "libvpx", "g": 12},
    "mkv": {"container": "matroska", "g": 12},
    "transport stream": {"container": "mpegts", "g": 12},
    "avi": {"container": "avi", "codec": "mpeg4", "g": 12},
    "mjpeg": {"container": "avi", "codec": "mjpeg"},
}


def chosen(content, numbers):
    clip = video.Video(content, 1 << 26)
    selection = clip.select(numbers)
    return clip, selection, np.array(list(clip.decode(selection, threading.Event())))


def every_frame(content):
    with av.open(io.BytesIO(content)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.fixture(scope="module")
def renderer():
    return open_renderer(VIDEO_MODEL)


@pytest.mark.parametrize("name", ENCODINGS)
def test_chosen_frames_are_those_of_a_whole_decoding(name):
    content = video_file(FRAMES, **ENCODINGS[name])
    for numbers in ([0, 10, 11, 13, 23, 59], [35], [3, 3, 46, 47, 48], list(range(60))):
        clip, selection, frames = chosen(content, numbers)
        assert clip.info == ((96, 64), 60, 10)
        assert selection.seconds == [number / 10 for number in numbers]
        assert np.array_equal(frames, every_frame(content)[numbers])
    assert clip.select([25, 50]).pixels < selection.pixels / 4


@pytest.mark.parametrize("rotation", [-90, 90, 180])
def test_a_phones_video_is_turned_upright(rotation):
    stored = [np.rot90(frame, -rotation // 90).copy() for frame in FRAMES[:5]]
    _, _, [frame] = chosen(video_file(stored, rotation=rotation, crf=5), [4])
    assert np.abs(frame.astype(int) - FRAMES[4]).mean() < 3


def test_a_recording_with_an_uneven_rate_has_its_true_times():
    times = [0, 30, 70, 100, 5000, 5040, 9000]
    clip, selection, frames = chosen(video_file(FRAMES[:7], 1000, "webm", "libvpx", times=times), [0, 3, 4, 6])
    assert (selection.seconds, len(frames)) == ([0, 0.1, 5, 9], 4)
    assert 9 <= clip.info.seconds < 11


def test_a_video_is_sampled_and_framed_as_by_transformers(renderer, tmp_path):
    clips = [(FRAMES[:3], 10, {}), (FRAMES, 10, {}), (FRAMES * 3, 2, {"num_frames": 21}), (FRAMES, 25, {"fps": 3})]
    jobs = []
    for number, (frames, fps, options) in enumerate(clips):
        (path := tmp_path / f"{number}.mp4").write_bytes(video_file(frames, fps))
        jobs.append(
            (fetch_folder(VIDEO_MODEL), [path, "What moves?"] if number else ["Look:", path, "\nWell?"], options)
        )
    for (_, parts, options), expected in zip(jobs, reference_processor.process(jobs), strict=True):
        response = render(renderer, parts, options)
        assert public_token_ids(response.prompts[0].token_ids, response.media) == expected["input_ids"][0].tolist()
        pixels = np.array([np.frombuffer(item.tensors["pixels"].data, np.uint8) for item in response.media])
        levels = (expected["pixel_values"][0] * 127.5 + 127.5).permute(0, 2, 3, 1).flatten(1).numpy()
        assert np.abs(pixels - levels).max() < 3  # torchvision rounds otherwise than Pillow


def test_of_two_hours_only_key_frames_are_decoded(renderer):
    content = long_video(7200, seconds_per_key=10)
    clip = video.Video(content, 1 << 26)
    selection = clip.select(np.linspace(30, 215970, 64, dtype=int).tolist())
    assert (clip.info.num_frames, [span.last - span.first for span in selection.spans]) == (216000, [0] * 64)
    assert np.abs(np.linspace(1, 7199, 64) - selection.seconds)[:-1].max() < 5.1
    text = renderer.tokenizer.hf.decode(
        [one for one in render(renderer, [("video", content)]).prompts[0].token_ids if one >= 0]
    )
    assert "sixty-four frames from a 2:00:00 [H:MM:SS] video" in text


@pytest.mark.parametrize(("seconds_per_key", "num_frames"), [(120, 60), (600, 0)])
def test_two_hours_with_few_key_frames_give_those_or_are_refused(renderer, seconds_per_key, num_frames):
    content = long_video(7200, seconds_per_key, (32, 32))
    if num_frames:
        selection = video.Video(content, 1 << 26).select(np.linspace(30, 215970, 64, dtype=int).tolist())
        assert (len(selection.seconds), selection.pixels) == (64, num_frames << 18)
        assert len(render(renderer, [("video", content)]).media) == 64
    else:
        with pytest.raises(InvalidRequest, match="--max-video-pixels"):
            render(renderer, [("video", content)])


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_long_videos_frames_are_upright_and_near_a_short_ones(renderer, container):
    def tiles(seconds_per_frame):
        rotation = 90 * (container == "mp4")
        content = video_file(
            moving_square(40, 640, 360),
            1,
            container,
            rotation=rotation,
            g=1,
            times=range(0, 40_000 * seconds_per_frame, 1000 * seconds_per_frame),
        )
        items = render(renderer, [("video", content)], {"num_frames": 2, "fps": 1000}).media
        return np.array([np.frombuffer(item.tensors["pixels"].data, np.uint8) for item in items], np.int16)

    assert 0 < np.abs(tiles(1) - tiles(60)).mean() < 3


def with_noise(content):
    middle = len(content) // 2
    return content[:middle] + np.random.default_rng(0).bytes(300) + content[middle + 300 :]


BUSY = [np.asarray(noise(96, 64, seed=number)) for number in range(40)]


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (b"", {}, "The video is damaged, or is no MP4"),
        (with_huge_index(video_file(moving_square(8), codec="mpeg4")), {}, "index that is far too large"),
        (encoded(noise(9, 9)), {}, "The video is damaged, or is no MP4"),
        (audio_file(tone(1)), {}, "has no moving picture"),
        (video_file(BUSY)[:20000], {}, "damaged"),
        (video_file(BUSY, 1, "webm", "libvpx", b="1M")[:20000], {}, "damaged or cut off"),
        (with_noise(video_file(BUSY, 1)), {}, "damaged or cut off"),
        (video_file(FRAMES), {"max_image_pixels": 6000}, "--max-image-pixels"),
        (video_file(FRAMES), {"max_media_bytes": 999}, "--max-media-bytes"),
        (video_file(FRAMES), {"max_video_frames": 5}, "would give 6 frames.*--max-video-frames"),
        (video_file(FRAMES), {"max_video_pixels": 1 << 23}, "--max-video-pixels"),
        (video_file(FRAMES), {"max_model_len": 300}, "at least 384 tokens"),
        (video_file(FRAMES), {"limit_mm_per_prompt": {"video": 0}}, "takes no video"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals(renderer, content, flags, words):
    with pytest.raises(InvalidRequest, match=words):
        render(open_renderer(VIDEO_MODEL, **flags) if flags else renderer, [("video", content)])


def test_too_many_frames_are_refused_whether_or_not_the_header_counts_them(monkeypatch):
    monkeypatch.setattr(video, "_MAX_FRAMES", 59)
    for name in ("h264", "mkv"):
        with pytest.raises(BadMedia, match="more than 59 frames"):
            video.Video(video_file(FRAMES, **ENCODINGS[name]), 1 << 26)


def test_decoding_ends_when_its_caller_has_gone():
    clip, cancelled = video.Video(video_file(FRAMES, g=12), 1 << 26), threading.Event()
    next(frames := clip.decode(clip.select([0, 25, 50]), cancelled))
    cancelled.set()
    with pytest.raises(CancelledError):
        next(frames)


def test_frames_that_grow_are_not_decoded():
    with av.open(file := io.BytesIO(), "w", "avi") as output:
        stream = output.add_stream("libx264", 25)
        stream.width = stream.height = 64
        parts = (
            video_file(moving_square(count, side, side), container="h264", preset="ultrafast")
            for count, side in ((30, 64), (3, 1024))
        )
        packets = [bytes(one) for part in parts for one in av.open(io.BytesIO(part), format="h264").demux() if one.size]
        for number, packet in enumerate(map(av.Packet, packets)):
            packet.stream, packet.pts, packet.dts, packet.is_keyframe = stream, number, number, number % 30 == 0
            packet.time_base = Fraction(1, 25)
            output.mux(packet)
    clip = video.Video(file.getvalue(), 1 << 26)
    with pytest.raises(BadMedia, match="damaged"):
        list(clip.decode(clip.select([0, 32]), threading.Event()))


def test_no_key_of_a_request_is_passed_over(tmp_path):
    FAMILIES["qwen3_vl"](tmp_path)
    qwen, clip = open_renderer(tmp_path, mm_processor_kwargs={"num_frames": 12}), ("video", video_file(FRAMES, 3))
    counts = [2 * len(render(qwen, [clip], options).media) for options in ({}, {"fps": 0.1}, {"fps": 3})]
    assert counts == [12, 4, 12]
    with pytest.raises(InvalidRequest, match=r"max_pixels is for images; a video takes .*size"):
        render(qwen, [clip], {"max_pixels": 4096})
