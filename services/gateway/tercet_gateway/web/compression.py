"""A request's `Content-Encoding`."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import zstandard

from tercet.runtime.errors import BodyTooLarge, MalformedRequest, quoted

_MAX_WINDOW_BYTES = 8 << 20  # the most that HTTP's zstd coding allows (RFC 9659)
_MAX_FRAMES = 1024
_SLICE_BYTES = 1024  # zstd expands 32,768 times at most, so a slice overshoots the limit by no more than 32 MiB
_ZLIB_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def coding_of(values: list[str]) -> str | None:
    """None for a plain body."""
    codings = [name for part in ",".join(values).lower().split(",") if (name := part.strip()) not in ("", "identity")]
    if (coding := ", ".join(codings)) and coding != "zstd" and coding not in _ZLIB_WINDOW_BITS:
        message = f"Content-Encoding cannot be {quoted(coding)}; send gzip, deflate, zstd or a plain body."
        raise MalformedRequest(message)
    return coding or None


def decompress(packed: bytes, coding: str, limit: int) -> bytes:
    """By slices, since zstandard's readers that bound their output do not tell when a frame is cut short."""
    new_frame: Callable[[], Any] = (
        zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES).decompressobj
        if coding == "zstd"
        else partial(zlib.decompressobj, _ZLIB_WINDOW_BITS[coding])
    )
    body, start = bytearray(), 0
    for _ in range(_MAX_FRAMES):
        frame = new_frame()
        while not frame.eof:
            if not (piece := packed[start : start + _SLICE_BYTES]):
                raise MalformedRequest(f"The {coding} body was cut off.", param="body")
            try:
                body += frame.decompress(piece)
            except (zstandard.ZstdError, zlib.error) as error:
                message = f"The body is not {coding} with a window of at most {_MAX_WINDOW_BYTES >> 20} MiB ({error})."
                raise MalformedRequest(message, param="body") from None
            if len(body) > limit:
                raise BodyTooLarge.over(limit)
            start += len(piece) - len(frame.unused_data)
        if start == len(packed):
            return bytes(body)
    raise MalformedRequest(f"The {coding} body has more than {_MAX_FRAMES} frames.", param="body")
