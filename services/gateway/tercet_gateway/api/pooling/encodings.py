"""Writes outputs as floats, base64 or bytes. A large reply is made in pieces, off the event loop, as it is read."""

import base64
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from fastapi import Response
from fastapi.responses import StreamingResponse

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.pooling.bodies import VectorFields
from tercet_gateway.api.pooling.job import Output

MAX_METADATA_BYTES = 60 << 10  # common clients give up at 64 KiB of headers
_PIECE_VALUES = 32 << 10  # about a millisecond of orjson, which holds the interpreter lock
_PIECE_BYTES = 256 << 10
_BYTE_ORDERS = {"native": "=", "big": ">", "little": "<"}

Json = dict[str, Any]


class _Format(NamedTuple):
    size: int  # in bytes
    mantissa_bits: int
    largest: float


_FORMATS = {
    "float32": _Format(4, 23, float(np.finfo(np.float32).max)),
    "float16": _Format(2, 10, 65504),
    "bfloat16": _Format(2, 7, 255 * 2.0**120),
    "fp8_e4m3": _Format(1, 3, 448),
    "fp8_e5m2": _Format(1, 2, 57344),
}


def to_bytes(output: Output, embed_dtype: str, endianness: str) -> bytes:
    """A value beyond the type's range becomes its largest, rather than infinity or NaN."""
    size, mantissa_bits, largest = _FORMATS[embed_dtype]
    values, layout = output.clip(-largest, largest), _BYTE_ORDERS[endianness]
    if embed_dtype.startswith("float"):
        return values.astype(f"{layout}f{size}", copy=False).tobytes()
    # NumPy lacks the others, and ml_dtypes, which has them, takes a second to import.
    least_exponent, magnitudes = 2 - (1 << (8 * size - 2 - mantissa_bits)), np.abs(values)
    exponents = np.frexp(np.maximum(magnitudes, np.float32(2.0**least_exponent)))[1] - 1
    steps = np.rint(np.ldexp(magnitudes, mantissa_bits - exponents)).astype(np.int32)  # a carry raises the exponent
    words = (
        steps + ((exponents - least_exponent) << mantissa_bits) + (np.signbit(values).astype(np.int32) << 8 * size - 1)
    )
    return bytes(words.astype(f"{layout}u{size}").tobytes())


def metadata_header(envelope: Json, shapes: Sequence[Sequence[int]], fields: VectorFields) -> dict[str, str]:
    """It needs only the shapes, so that one which is too long is refused before the model runs."""
    if fields.encoding_format != "bytes":
        return {}
    layout, items, end = {"embed_dtype": fields.embed_dtype, "endianness": fields.endianness}, [], 0
    for index, shape in enumerate(shapes):
        start, end = end, end + math.prod(shape) * _FORMATS[fields.embed_dtype].size
        items.append({"index": index, **layout, "start": start, "end": end, "shape": shape})
    head = {key: envelope[key] for key in ("id", "created", "model")}
    usage = {key: envelope["usage"][key] for key in ("prompt_tokens", "total_tokens")}
    text = json.dumps({**head, "usage": usage, "data": items}, separators=(",", ":"))  # ASCII, unlike orjson's
    if len(text) > MAX_METADATA_BYTES:
        raise InvalidRequest(
            f"With {len(shapes)} inputs the metadata header would have {len(text)} bytes; the most is "
            f"{MAX_METADATA_BYTES}. Send fewer, or set encoding_format to bytes_only or base64.",
            param="encoding_format",
        )
    return {"metadata": text}


def vectors_response(
    envelope: Json, outputs: list[Output], fields: VectorFields, headers: dict[str, str], *, kind: str, key: str
) -> Response:
    """Each item's `object` is `kind`, and it has its output under `key`."""

    def binary(output: Output) -> bytes:
        return to_bytes(output, fields.embed_dtype, fields.endianness)

    def as_base64(output: Output) -> Iterable[bytes]:
        return b'"', *(base64.b64encode(binary(part)) for part in _parts(output.ravel(), 3 * _PIECE_VALUES)), b'"'

    if fields.encoding_format in ("bytes", "bytes_only"):
        pieces = (binary(part) for output in outputs for part in _parts(output.ravel(), _PIECE_VALUES))
        version = {"x-system-fingerprint": envelope["system_fingerprint"]}
        return _response(pieces, outputs, "application/octet-stream", headers | version)
    write = as_base64 if fields.encoding_format == "base64" else _as_floats
    return _response(_list(envelope, outputs, lambda _: {"object": kind}, key, write), outputs, "application/json", {})


def classes_response(envelope: Json, outputs: list[Output], labels: Sequence[str]) -> Response:
    def described(output: Output) -> Json:
        return {
            "label": labels[best] if (best := int(output.argmax())) < len(labels) else None,
            "num_classes": len(output),
        }

    return _response(_list(envelope, outputs, described, "probs", _as_floats), outputs, "application/json", {})


def _parts(array: Output, length: int) -> Iterator[Output]:
    return (array[start : start + length] for start in range(0, len(array), length))


def _as_floats(output: Output) -> Iterator[bytes]:
    rows_in_piece = max(1, _PIECE_VALUES * len(output) // output.size)
    for index, part in enumerate(_parts(output, rows_in_piece)):
        yield (b"," if index else b"[") + orjson.dumps(part, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    yield b"]"


def _list(
    envelope: Json,
    outputs: list[Output],
    describe: Callable[[Output], Json],
    key: str,
    write: Callable[[Output], Iterable[bytes]],
) -> Iterator[bytes]:
    def left_open(members: Json, last_key: str) -> bytes:
        return orjson.dumps({**members, last_key: None}).removesuffix(b"null}")

    yield left_open(envelope, "data")
    for index, output in enumerate(outputs):
        yield (b"}," if index else b"[") + left_open({"index": index, **describe(output)}, key)
        yield from write(output)
    yield b"}]}"


def _response(pieces: Iterable[bytes], outputs: list[Output], media_type: str, headers: dict[str, str]) -> Response:
    if sum(output.size for output in outputs) <= 2 * _PIECE_VALUES:
        return Response(b"".join(pieces), headers=headers, media_type=media_type)
    return StreamingResponse(_gathered(pieces), headers=headers, media_type=media_type)


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Starlette takes each from a thread, which would be slow for many small ones."""
    held = bytearray()
    for piece in pieces:
        held += piece
        if len(held) >= _PIECE_BYTES:
            yield bytes(held)
            held.clear()
    yield bytes(held)
