"""A plain model of the AMX instructions, after Intel's Software Developer's Manual, for generated code to call.

What a processor would fault on is noted in `faults`, since an exception cannot pass through machine code.
"""

import ctypes
import struct
import threading

import numpy as np
from llvmlite import ir
from numba import njit

from tercet_worker.kernels.cpu.amx import instructions, probe

NAMES = "ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64", "tdpbsud", "tdpbf16ps"
_I64 = ir.IntType(64)


@njit
def _flushed(value):
    """Rounded to the nearest float32, with zero in place of a denormal."""
    single = np.float32(value)
    return np.float64(single * np.float32(0) if abs(single) < 2.0**-126 else single)


@njit
def _add_bfloat16_products(c, a, b):
    """A pair's first and second numbers have sums of their own, which meet before they reach `c`."""
    for m in range(c.shape[0]):
        for n in range(c.shape[1]):
            even = odd = 0.0
            for k in range(b.shape[0]):
                even = _flushed(even + _flushed(a[m, 2 * k]) * _flushed(b[k, 2 * n]))
                odd = _flushed(odd + _flushed(a[m, 2 * k + 1]) * _flushed(b[k, 2 * n + 1]))
            c[m, n] = _flushed(_flushed(c[m, n]) + _flushed(even + odd))


def _widened(tile):
    return (tile.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _memory(address, shape, stride):
    span = (ctypes.c_char * ((shape[0] - 1) * stride + shape[1])).from_address(address)
    return np.ndarray(shape, np.uint8, span, strides=(stride, 1))


class TileModel:
    def __init__(self, monkeypatch):
        """Takes the instructions' place in the code that is generated from here on."""
        self.faults, self.used = [], set()
        self._thread = threading.local()
        self._callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._execute)
        monkeypatch.setattr(instructions, "emit_instruction", self._emit)
        monkeypatch.setattr(instructions, "why_unavailable", lambda: None)
        monkeypatch.setattr(probe, "run", lambda *_: None)  # the model cannot be called from another process

    def _emit(self, builder, name, *operands):
        words = [(builder.ptrtoint if one.type.is_pointer else builder.zext)(one, _I64) for one in operands]
        address = _I64(ctypes.cast(self._callback, ctypes.c_void_p).value)
        function = builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [_I64] * 4).as_pointer())
        builder.call(function, [_I64(NAMES.index(name)), *words, *[_I64(0)] * (3 - len(words))])

    def _execute(self, opcode, *operands):
        self.used.add(NAMES[opcode])
        try:
            getattr(self, NAMES[opcode])(*operands)
        except Exception as error:
            self.faults.append((NAMES[opcode], repr(error)))

    def ldtilecfg(self, address, *_):
        palette, start_row, reserved, *sizes = struct.unpack("<BB14s16H16B", ctypes.string_at(address, 64))
        shapes = list(zip(sizes[16:], sizes[:16], strict=True))
        assert (palette, start_row, reserved, shapes[8:]) == (1, 0, bytes(14), [(0, 0)] * 8)
        assert all(rows <= 16 and width <= 64 and bool(rows) == bool(width) for rows, width in shapes)
        self._thread.tiles = {n: np.zeros(shape, np.uint8) for n, shape in enumerate(shapes) if shape[0]}

    def tilerelease(self, *_):
        self._thread.tiles = {}

    def _tile(self, number):
        tile = self._thread.tiles[number]
        assert tile.shape[1] % 4 == 0
        return tile

    def tilezero(self, number, *_):
        self._tile(number)[:] = 0

    def tileloadd64(self, number, address, stride):
        self._tile(number)[:] = _memory(address, self._tile(number).shape, stride)

    def tilestored64(self, number, address, stride):
        _memory(address, self._tile(number).shape, stride)[:] = self._tile(number)

    def _factors(self, numbers):
        c, a, b = map(self._tile, numbers)
        assert len(set(numbers)) == 3
        assert (len(a), a.shape[1], b.shape[1]) == (len(c), 4 * len(b), c.shape[1])
        return c, a, b

    def tdpbsud(self, *numbers):
        """The first factor's bytes are signed, and the second's unsigned."""
        c, a, b = self._factors(numbers)
        columns = b.reshape(len(b), -1, 4).transpose(0, 2, 1).reshape(4 * len(b), -1)
        c.view(np.int32)[:] += a.view(np.int8).astype(np.int32) @ columns.astype(np.int32)

    def tdpbf16ps(self, *numbers):
        c, a, b = self._factors(numbers)
        _add_bfloat16_products(c.view(np.float32), _widened(a), _widened(b))
