"""Speech from espeak-ng, and audio and video files as FFmpeg's encoders write them."""

import base64
import io
import random
import re
import struct
import subprocess
from fractions import Fraction
from functools import cache

import av
import numpy as np

RATE = 16000
WHISPER, VIDEO_MODEL = "openai/whisper-base", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FORMATS = {
    "wav": {"codec": "pcm_s24le", "rate": 48000, "layout": "stereo"},
    "mp3": {"container": "mp3", "codec": "libmp3lame", "rate": 44100, "layout": "stereo"},
    "flac": {"container": "flac", "codec": "flac", "rate": 96000, "layout": "5.1"},
    "ogg": {"container": "ogg", "codec": "libopus", "rate": 24000},
    "m4a": {"container": "ipod", "codec": "aac", "rate": 22050, "layout": "stereo"},
    "webm": {"container": "webm", "codec": "libopus", "rate": 48000, "layout": "stereo"},
}


def read_samples(content):
    with av.open(io.BytesIO(content)) as container:
        resampler = av.AudioResampler("flt", "mono", RATE)
        frames = [own for frame in (*container.decode(audio=0), None) for own in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


@cache
def speak(text, voice="en-us"):
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return read_samples(subprocess.run(command, capture_output=True, check=True).stdout)


def tone(seconds, pitch=440):
    times = np.arange(round(seconds * RATE)) / RATE
    return (0.3 * np.sin(2 * np.pi * pitch * times * (1 + times / 9))).astype(np.float32)


def audio_file(samples, container="wav", codec="pcm_f32le", rate=RATE, layout="mono", **options):
    with av.open(file := io.BytesIO(), "w", container, options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def video_file(frames, fps=10, container="mp4", codec="libx264", rotation=0, times=None, **options):
    """`rotation` is the turn to the left that a player is to make. `times` are in milliseconds."""
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, fps, {key: str(value) for key, value in options.items()})
        for number, pixels in enumerate(map(np.asarray, frames)):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if not number:
                stream.width, stream.height = frame.width, frame.height
                stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
                if rotation:
                    stream.set_display_rotation(rotation)
                if times:
                    stream.codec_context.time_base = Fraction(1, 1000)
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def long_video(seconds, seconds_per_key, size=(96, 64), container="mp4"):
    """Thirty frames a second. One group of them is encoded, and then repeated."""
    count = 30 * seconds_per_key
    group = video_file(moving_square(count, *size), 30, preset="veryfast", g=count, sc_threshold=0)
    with av.open(io.BytesIO(group)) as source, av.open(file := io.BytesIO(), "w", container) as output:
        stream, tick = output.add_stream_from_template(source.streams[0]), source.streams[0].time_base
        packets = [(bytes(one), one.pts, one.dts, one.duration, one.is_keyframe) for one in source.demux() if one.size]
        for start in range(0, round(seconds / tick), round(seconds_per_key / tick)):
            for data, pts, dts, duration, is_key in packets:
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, tick, is_key
                packet.pts, packet.dts, packet.duration = start + pts, start + dts, duration
                output.mux(packet)
    return file.getvalue()


def with_huge_index(mp4, count=15_000_000):
    """Its tables claim that many packets of one byte."""
    content = bytearray(mp4)
    for box, offset, numbers in ((b"stsz", 8, (1, count)), (b"stsc", 16, (count,)), (b"stts", 12, (count,))):
        struct.pack_into(f">{len(numbers)}I", content, content.rindex(box) + offset, *numbers)
    return bytes(content)


def moving_square(count, width=96, height=64):
    """No two frames are alike, and none looks the same when it is turned."""
    for number in range(count):
        pixels = np.full((height, width, 3), 255, np.uint8)
        pixels[: height // 8] = 0, 0, number * 7 % 256
        left = number * (width - height // 4) // count
        pixels[height // 2 : height * 3 // 4, left : left + height // 4] = 220, 0, 0
        yield pixels


def media_url(content):
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def words(text):
    return re.findall(r"[\w']+", text.lower())


def story(sentences, seed=0):
    """Plain words that a small model hears well, about four seconds a sentence."""
    rng = random.Random(seed)
    who = [
        "The doctor",
        "My brother",
        "A young teacher",
        "Our neighbor",
        "The little girl",
        "His mother",
        "The captain",
    ]
    did = ["opened", "found", "cleaned", "carried", "painted", "wanted", "remembered", "visited"]
    what = ["the window", "a yellow house", "the kitchen", "a beautiful picture", "the old station", "another garden"]
    when = ["in the morning", "after dinner", "on Saturday", "before the summer", "with a friend", "last December"]
    return " ".join(" ".join(map(rng.choice, (who, did, what, when))) + "." for _ in range(sentences))
