"""Speech from espeak-ng, and audio and video files as FFmpeg's encoders write them."""

import base64
import io
import random
import re
import subprocess
from fractions import Fraction
from functools import cache

import av
import numpy as np

RATE = 16000
WHISPER = "openai/whisper-base"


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
    who = ["The doctor", "My brother", "A young teacher", "Our neighbor", "The little girl", "His mother", "The captain"]
    did = ["opened", "found", "cleaned", "carried", "painted", "wanted", "remembered", "visited"]
    what = ["the window", "a yellow house", "the kitchen", "a beautiful picture", "the old station", "another garden"]
    when = ["in the morning", "after dinner", "on Saturday", "before the summer", "with a friend", "last December"]
    return " ".join(" ".join(map(rng.choice, (who, did, what, when))) + "." for _ in range(sentences))
