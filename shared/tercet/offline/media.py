"""A script's images, clips and recordings, as the files that a request holds. None of these formats loses anything."""

import base64
import io
import json
import struct
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from tercet.offline.params import Json

_KINDS = "image", "video", "audio"
_FASTEST_RATE = 1000


class _Clip:
    """No dataclass, which orjson would write by itself. If it `is_sampled`, the model is to see every frame."""

    def __init__(self, frames: Any, fps: Fraction, is_sampled: bool) -> None:
        self.frames, self.fps, self.is_sampled = frames, fps, is_sampled


class _Recording:
    def __init__(self, samples: Any, rate: int) -> None:
        self.samples, self.rate = samples, rate


def as_chat(prompt: Json) -> Json:
    """Only chat takes media. So a prompt that has some becomes a template, which writes its text and nothing else."""
    data, options = prompt["multi_modal_data"], prompt.get("mm_processor_kwargs") or {}
    items = [(kind, _read(kind, item)) for kind, given in data.items() for item in _listed(kind, given)]
    clips = [item for _, item in items if isinstance(item, _Clip)]
    if any(clip.is_sampled for clip in clips) or (clips and options.get("do_sample_frames") is False):
        every_frame = {"fps": _FASTEST_RATE, "num_frames": max(len(clip.frames) for clip in clips)}
        options = options | every_frame | {"do_sample_frames": True}
    return {
        "messages": [{"role": "user", "content": [_part(kind, item) for kind, item in items]}],
        "chat_template": "{{ " + json.dumps(prompt["prompt"], ensure_ascii=False) + " }}",
        "add_special_tokens": True,
        "mm_processor_kwargs": options,
    }


def with_image_urls(message: Any) -> Any:
    """An `image_pil` part becomes an `image_url`."""

    def convert(part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        if refused := part.keys() & {f"{kind}_embeds" for kind in _KINDS}:
            raise ValueError(f"{min(refused)} is not supported by Tercet; give the media themselves.")
        return _part("image", _read("image", part["image_pil"])) if "image_pil" in part else part

    if not isinstance(message, Mapping) or not isinstance(content := message.get("content"), list):
        return message
    return {**message, "content": list(map(convert, content))}


def has_media(messages: Sequence[Any]) -> bool:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    kinds = "image_url", "video_url", "audio_url", "input_audio", "prompt_embeds"
    return any(isinstance(part, Mapping) and part.keys() & kinds for part in parts)


def data_url(item: Any) -> str | None:
    """Made only as its request is sent, since a call's files together may be large. None for what is no medium."""
    if isinstance(item, _Clip):
        kind, content = "video/quicktime", _movie(item)
    elif isinstance(item, _Recording):
        kind, content = "audio/wav", _wave(item)
    elif _is_pil(item):
        image = item if item.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else item.convert("RGB")
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
        kind, content = "image/png", file.getvalue()
    else:
        return None
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _part(kind: str, item: Any) -> Json:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": item}}


def _is_pil(item: Any) -> bool:
    return hasattr(item, "getpixel")


def _listed(kind: str, given: Any) -> list[Any]:
    if kind not in _KINDS:
        raise ValueError(f"multi_modal_data cannot have {kind!r}; it takes {', '.join(_KINDS)}.")
    return given if isinstance(given, list) else [given]


def _read(kind: str, item: Any) -> Any:
    match kind, item:
        case _, str():
            return item
        case _, None:
            raise ValueError(f"The {kind} is None; multi_modal_uuids cannot stand in for it.")
        case "image", _ if _is_pil(item):
            return item
        case "image", _ if (pixels := _pixels(item, 3)) is not None:
            from PIL import Image

            return Image.fromarray(pixels)
        case "audio", (samples, rate) if isinstance(item, tuple):
            return _recording(samples, rate)
        case "video", (frames, {"fps": _} as about) if (pixels := _pixels(frames, 4)) is not None:
            return _clip(pixels, about)
    forms = {
        "image": "a PIL image or an RGB array of uint8",
        "video": "(frames, {'fps': rate}) with RGB frames of uint8",
        "audio": "(samples, rate)",
    }
    raise ValueError(f"The {kind} must be a URL, or {forms[kind]}. Embeddings are not supported by Tercet.")


def _pixels(item: Any, dimensions: int) -> Any:
    """With the colours last, or None for anything but 8-bit RGB."""
    import numpy as np

    if not str(getattr(item, "dtype", "uint8")).endswith("uint8"):
        return None
    pixels = np.asarray(item)
    if pixels.dtype != np.uint8 or pixels.ndim != dimensions or not pixels.size:
        return None
    return pixels if pixels.shape[-1] == 3 else np.moveaxis(pixels, -3, -1) if pixels.shape[-3] == 3 else None


def _clip(frames: Any, about: Mapping[str, Any]) -> _Clip:
    given = about.get("frames_indices")
    indices = list(range(len(frames)) if given is None else map(int, given))
    step = indices[1] if len(indices) > 1 else 1
    if step < 1 or indices != list(range(0, step * len(frames), step)):
        raise ValueError("The video's frames_indices must be evenly spaced from 0; give all its frames, or a URL.")
    if not 0 < (fps := about["fps"] or 0) <= _FASTEST_RATE:
        raise ValueError(f"The video's fps must be above 0, and at most {_FASTEST_RATE}.")
    return _Clip(frames, Fraction(fps / step).limit_denominator(10_000), not about.get("do_sample_frames"))


def _recording(samples: Any, rate: Any) -> _Recording:
    import numpy as np

    values = np.asarray(samples)
    if values.dtype.kind != "f" or values.ndim not in (1, 2) or not 0 < rate < 1 << 24:
        raise ValueError("The audio must be (samples, rate), with samples that are floats and a rate in hertz.")
    mono = values if values.ndim == 1 else values.mean(int(np.argmin(values.shape)))
    return _Recording(mono, round(rate))


def _wave(recording: _Recording) -> bytes:
    """The standard library writes no floats."""
    data, rate = recording.samples.astype("<f4").tobytes(), recording.rate
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    body = b"WAVE" + form + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + bytes(body)


def _movie(clip: _Clip) -> bytes:
    import av

    with av.open(file := io.BytesIO(), "w", "mov") as movie:
        stream: Any = movie.add_stream("png", clip.fps, {"compression_level": "1"})
        (stream.height, stream.width), stream.pix_fmt = clip.frames.shape[1:3], "rgb24"
        for pixels in clip.frames:
            movie.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.copy(), "rgb24")))
        movie.mux(stream.encode(None))
    return file.getvalue()
