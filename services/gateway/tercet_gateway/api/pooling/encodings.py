"""Writes outputs as floats, base64 or bytes, in pieces, so that a large reply can be made as it is read."""

import base64
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import orjson

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.pooling.request import VectorRequest
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.pipeline import PoolOutput

MAX_METADATA_BYTES = 60 << 10  # common clients give up at 64 KiB of headers
_PIECE_VALUES = 32 << 10  # about a millisecond of orjson, which holds the interpreter lock
_BYTE_ORDERS = {"native": "=", "big": ">", "little": "<"}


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


def to_bytes(output: PoolOutput, embed_dtype: str, endianness: str) -> bytes:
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


def metadata(envelope: Json, shapes: Sequence[Sequence[int]], body: VectorRequest) -> str:
    """Where each output lies among the bytes. It needs only the shapes, so it can be refused before the model runs."""
    layout, items, end = {"embed_dtype": body.embed_dtype, "endianness": body.endianness}, [], 0
    for index, shape in enumerate(shapes):
        start, end = end, end + math.prod(shape) * _FORMATS[body.embed_dtype].size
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
    return text


def vector_bytes(output: PoolOutput, body: VectorRequest, piece_values: int = _PIECE_VALUES) -> Iterator[bytes]:
    return (to_bytes(part, body.embed_dtype, body.endianness) for part in _parts(output.ravel(), piece_values))


def vectors_json(
    envelope: Json, outputs: list[PoolOutput], body: VectorRequest, kind: str, key: str
) -> Iterator[bytes]:
    """Each item's `object` is `kind`, and it has its output under `key`."""

    def as_base64(output: PoolOutput) -> Iterable[bytes]:
        return b'"', *map(base64.b64encode, vector_bytes(output, body, 3 * _PIECE_VALUES)), b'"'

    write = as_base64 if body.encoding_format == "base64" else _as_floats
    return _list(envelope, outputs, lambda _: {"object": kind}, key, write)


def classes_json(envelope: Json, outputs: list[PoolOutput], labels: Sequence[str]) -> Iterator[bytes]:
    def describe(output: PoolOutput) -> Json:
        best = int(output.argmax())
        return {"label": labels[best] if best < len(labels) else None, "num_classes": len(output)}

    return _list(envelope, outputs, describe, "probs", _as_floats)


def _parts(array: PoolOutput, length: int) -> Iterator[PoolOutput]:
    return (array[start : start + length] for start in range(0, len(array), length))


def _as_floats(output: PoolOutput) -> Iterator[bytes]:
    rows_in_piece = max(1, _PIECE_VALUES * len(output) // output.size)
    for index, part in enumerate(_parts(output, rows_in_piece)):
        yield (b"," if index else b"[") + orjson.dumps(part, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    yield b"]"


def _list(
    envelope: Json,
    outputs: list[PoolOutput],
    describe: Callable[[PoolOutput], Json],
    key: str,
    write: Callable[[PoolOutput], Iterable[bytes]],
) -> Iterator[bytes]:
    def left_open(members: Json, last_key: str) -> bytes:
        return orjson.dumps({**members, last_key: None}).removesuffix(b"null}")

    yield left_open(envelope, "data")
    for index, output in enumerate(outputs):
        yield (b"}," if index else b"[") + left_open({"index": index, **describe(output)}, key)
        yield from write(output)
    yield b"}]}"
