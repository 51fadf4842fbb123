"""GGUF's quantized types. Each stores a row as blocks of 32 or 256 values, with their codes and scales together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight

_Bytes = NDArray[np.uint8]  # [blocks, bytes]
_Fields = tuple[NDArray[Any], ...]
_CHUNK_BYTES = 1 << 17  # so that the work on a chunk stays in the processor's cache
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def _columns(blocks: _Bytes, start: int, stop: int) -> _Bytes:
    """A contiguous copy. numpy is slow over short rows, so each is moved as one item."""
    return blocks[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)


def _unpack(packed: _Bytes, bits: int, run: int) -> _Bytes:
    """In each `run` of bytes, the lowest `bits` of all come first, then the next of all, and so on."""
    item, mask = f"V{run}", np.uint8((1 << bits) - 1)
    fields = np.empty((packed.size // run, 8 // bits), item)
    # Bits that cross into the next byte of a word are masked off, and whole words shift several times faster.
    words = packed.reshape(-1).view(np.uint16)
    for index in range(8 // bits):
        fields[:, index] = ((words >> index * bits).view(np.uint8) & mask).view(item)
    return fields.view(np.uint8).reshape(len(packed), -1)


def _codes(blocks: _Bytes, start: int, stop: int, bits: int, run: int) -> _Bytes:
    return _unpack(_columns(blocks, start, stop), bits, run)


def _half(blocks: _Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view(np.float16)


def _join(low: _Bytes, high: _Bytes, low_bits: int) -> _Bytes:
    return low | high * np.uint8(1 << low_bits)


def _signed(codes: _Bytes) -> NDArray[np.int8]:
    """Scales of six bits, centred."""
    return codes.view(np.int8) - np.int8(32)


def _five_bits(blocks: _Bytes, start: int) -> _Bytes:
    high = np.unpackbits(_columns(blocks, start, start + 4), bitorder="little").reshape(len(blocks), -1)
    return _join(_codes(blocks, start + 4, start + 20, 4, 16), high, 4)


def _k_factors(blocks: _Bytes) -> _Fields:
    """Eight scales and eight offsets of six bits, each under a float16. The last four of each keep their upper two
    bits in the bytes of the first four."""
    first_scales, first_offsets, rest = _columns(blocks, 4, 16).view(np.uint32).T

    def eight(first: NDArray[np.uint32], low: NDArray[np.uint32]) -> _Bytes:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1).view(np.uint8)

    return eight(first_scales, rest), _half(blocks, 0), eight(first_offsets, rest >> 4), _half(blocks, 2)


def _q8_0(blocks: _Bytes) -> _Fields:
    return _columns(blocks, 2, 34) ^ np.uint8(0x80), _half(blocks, 0)


def _q4_0(blocks: _Bytes) -> _Fields:
    return _codes(blocks, 2, 18, 4, 16), _half(blocks, 0)


def _q4_1(blocks: _Bytes) -> _Fields:
    return _codes(blocks, 4, 20, 4, 16), _half(blocks, 0), -_half(blocks, 2)


def _q5_0(blocks: _Bytes) -> _Fields:
    return _five_bits(blocks, 2), _half(blocks, 0)


def _q5_1(blocks: _Bytes) -> _Fields:
    return _five_bits(blocks, 4), _half(blocks, 0), -_half(blocks, 2)


def _q2_k(blocks: _Bytes) -> _Fields:
    both = _columns(blocks, 0, 16)
    return _codes(blocks, 16, 80, 2, 32), both & np.uint8(15), _half(blocks, 80), both >> 4, _half(blocks, 82)


def _q3_k(blocks: _Bytes) -> _Fields:
    scales = _join(_codes(blocks, 96, 104, 4, 8), _codes(blocks, 104, 108, 2, 4), 4)
    return _join(_codes(blocks, 32, 96, 2, 32), _codes(blocks, 0, 32, 1, 32), 2), _signed(scales), _half(blocks, 108)


def _q4_k(blocks: _Bytes) -> _Fields:
    return _codes(blocks, 16, 144, 4, 32), *_k_factors(blocks)


def _q5_k(blocks: _Bytes) -> _Fields:
    return _join(_codes(blocks, 48, 176, 4, 32), _codes(blocks, 16, 48, 1, 32), 4), *_k_factors(blocks)


def _q6_k(blocks: _Bytes) -> _Fields:
    codes = _join(_codes(blocks, 0, 128, 4, 64), _codes(blocks, 128, 192, 2, 32), 4)
    return codes, _columns(blocks, 192, 208).view(np.int8), _half(blocks, 208)


def _iq4_xs(blocks: _Bytes) -> _Fields:
    scales = _join(_codes(blocks, 4, 8, 4, 1), _codes(blocks, 2, 4, 2, 1), 4)
    return _codes(blocks, 8, 136, 4, 16), _signed(scales), _half(blocks, 0)


def _mxfp4(blocks: _Bytes) -> _Fields:
    return _codes(blocks, 1, 17, 4, 16), blocks[:, :1]


@dataclass(frozen=True)
class _Type:
    split: Callable[[_Bytes], _Fields]
    """For each block: its codes, the factors of its scales, and any factors of its offsets."""
    bits: int
    zero_point: int = 0
    has_offsets: bool = False
    table: tuple[float, ...] = ()
    scale_dtype: torch.dtype | None = None  # where numpy lacks it


_TYPES = {
    "Q8_0": _Type(_q8_0, 8, zero_point=128),
    "Q4_0": _Type(_q4_0, 4, zero_point=8),
    "Q4_1": _Type(_q4_1, 4, has_offsets=True),
    "Q5_0": _Type(_q5_0, 5, zero_point=16),
    "Q5_1": _Type(_q5_1, 5, has_offsets=True),
    "Q2_K": _Type(_q2_k, 2, has_offsets=True),
    "Q3_K": _Type(_q3_k, 3, zero_point=4),
    "Q4_K": _Type(_q4_k, 4, has_offsets=True),
    "Q5_K": _Type(_q5_k, 5, has_offsets=True),
    "Q6_K": _Type(_q6_k, 6, zero_point=32),
    "IQ4_NL": _Type(_q4_0, 4, table=_IQ4_LEVELS),
    "IQ4_XS": _Type(_iq4_xs, 4, table=_IQ4_LEVELS),
    "MXFP4": _Type(_mxfp4, 4, table=_E2M1_LEVELS, scale_dtype=torch.float8_e8m0fnu),
}


def read_blocks(type_name: str, blocks: _Bytes, rows: int) -> QuantizedWeight:
    """`blocks` is `[blocks, bytes in a block]`, and holds this many rows."""
    kind, step = _TYPES[type_name], _CHUNK_BYTES // blocks.shape[1]
    fields = [np.empty((len(blocks), field.shape[1]), field.dtype) for field in kind.split(blocks[:1])]
    for start in range(0, len(blocks), step):
        for field, chunk in zip(fields, kind.split(blocks[start : start + step]), strict=True):
            field[start : start + step] = chunk
    codes, *numbers = (torch.from_numpy(field).view(rows, -1) for field in fields)
    factors = [Groups(each.view(kind.scale_dtype or each.dtype), codes.shape[1] // each.shape[1]) for each in numbers]
    num_scales = len(factors) // 2 if kind.has_offsets else len(factors)
    return QuantizedWeight(
        codes,
        kind.bits,
        tuple(factors[:num_scales]),
        code_type="table" if kind.table else "int",
        table=tuple(map(float, kind.table)),
        zero_point=kind.zero_point,
        offsets=tuple(factors[num_scales:]),
    )
