"""Parses the start of a GGUF file: its metadata, and where its tensors are.

`gguf.GGUFReader` takes seconds over a vocabulary, trusts every count, and needs the whole file.
"""

import hashlib
import math
import mmap
import struct
from array import array
from pathlib import Path
from typing import Any, NamedTuple

from tercet.model.checkpoint import locate_errors
from tercet.model.gguf.constants import BLOCK_SIZES, DEFAULT_ALIGNMENT, TYPE_NAMES, ValueType
from tercet.runtime.errors import StartupError, quoted

MAX_HEADER_BYTES = 64 << 20
_MAX_ENTRIES, _MAX_ITEMS, _MAX_DIMENSIONS = 1 << 16, 1 << 22, 4
_VERSIONS = (2, 3)
_CODES: dict[int, str] = {
    **{ValueType.UINT8: "B", ValueType.UINT16: "H", ValueType.UINT32: "I", ValueType.UINT64: "Q"},
    **{ValueType.INT8: "b", ValueType.INT16: "h", ValueType.INT32: "i", ValueType.INT64: "q"},
    **{ValueType.FLOAT32: "f", ValueType.FLOAT64: "d", ValueType.BOOL: "?"},
}
_LENGTH = struct.Struct("<Q")
_OTHER_FILES = {
    b"version https://git-lfs": "is a Git LFS pointer, and not the file; run git lfs pull",
    b"<": "is a web page, and not the file; download it from its /resolve/ address",
}


class CutOff(StartupError):
    """The bytes end within the header."""


class TensorInfo(NamedTuple):
    path: Path
    name: str
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    offset: int  # from the file's start

    @property
    def nbytes(self) -> int:
        values, size = BLOCK_SIZES[self.type]
        return math.prod(self.shape) // values * size

    def read_into(self, buffer: Any) -> None:
        """Not through a mapping, whose pages would count towards the process's memory."""
        with locate_errors(self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(buffer) < self.nbytes:
                raise StartupError(f"{self.path} is cut off in {self.name}; download it again.")


class Header(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    alignment: int
    digest: str
    file_size: int | None = None  # None if only the header is at hand


class _Parser:
    def __init__(self, data: bytes | mmap.mmap, path: Path) -> None:
        self._data, self._path = data, path
        self.position, self.place = 4, "its counts"

    def damaged(self, cause: str) -> StartupError:
        return StartupError(f"{self._path} is damaged at {self.place}: {cause}; download it again.")

    def _overrun(self, end: int) -> StartupError:
        if end > MAX_HEADER_BYTES:
            return self.damaged(f"its header would be over {MAX_HEADER_BYTES >> 20} MiB")
        return CutOff(f"{self._path} is cut off in its header, at {self.place}; download it again.")

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > min(len(self._data), MAX_HEADER_BYTES):
            raise self._overrun(self.position)
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def count(self, code: str, most: int, what: str) -> int:
        if (count := int(self.number(code))) > most:
            raise self.damaged(f"it claims {count} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so this loop calls nothing of the parser's."""
        data, end, limit, texts = self._data, self.position, min(len(self._data), MAX_HEADER_BYTES), []
        try:
            for _ in range(count):
                start = end + 8
                end = start + (_LENGTH.unpack_from(data, end)[0] if start <= limit else 0)
                if end > limit:
                    raise self._overrun(end)
                texts.append(data[start:end].decode())
        except UnicodeDecodeError:
            raise self.damaged("its text is not UTF-8") from None
        self.position = end
        return texts

    def value(self) -> Any:
        if (kind := self.number("I")) == ValueType.STRING:
            return self.strings(1)[0]
        if kind != ValueType.ARRAY:
            number = self.number(self._code(kind))
            return _shortest(number) if kind == ValueType.FLOAT32 else number
        kind, count = self.number("I"), self.count("Q", _MAX_ITEMS, "items")
        if kind == ValueType.STRING:
            return self.strings(count)
        code = self._code(kind).replace("?", "B")
        return array(code, self._take(count * struct.calcsize(code)))

    def _code(self, kind: int) -> str:
        if kind not in _CODES:
            raise self.damaged(f"a value has the type {kind}")
        return _CODES[kind]


def _shortest(value: float) -> float:
    """The decimal that was rounded to this float32: 0.6, and not 0.6000000238."""
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((decimal for decimal in decimals if array("f", [decimal])[0] == value), value)


def _check_kind(start: bytes, path: Path) -> None:
    if not start.startswith(b"GGUF"):
        unknown = "is not a GGUF file; give one, or a model's folder" if start else "is empty; download it again"
        cause = next((cause for opening, cause in _OTHER_FILES.items() if start.startswith(opening)), unknown)
        raise StartupError(f"{path} {cause}.")
    if int.from_bytes(start[4:8], "big") in _VERSIONS and len(start) >= 8:
        raise StartupError(f"{path} is big-endian, which is not supported; use a little-endian file.")


def parse(data: bytes | mmap.mmap, path: Path) -> Header:
    _check_kind(data[:32], path)
    parser = _Parser(data, path)
    if (version := parser.number("I")) not in _VERSIONS:
        raise StartupError(f"{path} has version {version} of GGUF, and Tercet reads 2 and 3; use another file.")
    num_tensors, num_keys = parser.count("Q", _MAX_ENTRIES, "tensors"), parser.count("Q", _MAX_ENTRIES, "keys")
    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        [key] = parser.strings(1)
        parser.place = quoted(key)
        if key in metadata:
            raise parser.damaged("it has that key twice")
        metadata[key] = parser.value()
    parser.place = "general.alignment"
    if type(alignment := metadata.get(parser.place, DEFAULT_ALIGNMENT)) is not int or alignment.bit_count() != 1:
        raise parser.damaged("it is no power of two")
    tensors, parser.place = [], "its list of tensors"
    for _ in range(num_tensors):
        [name] = parser.strings(1)
        parser.place = quoted(name)
        shape = [parser.number("Q") for _ in range(parser.count("I", _MAX_DIMENSIONS, "dimensions"))]
        kind, offset = parser.number("I"), parser.number("Q")
        tensors.append(TensorInfo(path, name, TYPE_NAMES.get(kind, f"number {kind}"), tuple(shape[::-1]), offset))
    data_start = parser.position + -parser.position % alignment
    tensors = [tensor._replace(offset=data_start + tensor.offset) for tensor in tensors]
    return Header(path, metadata, tensors, alignment, hashlib.sha256(data[: parser.position]).hexdigest())


def read(path: Path) -> Header:
    with locate_errors(path), path.open("rb") as file:
        _check_kind(file.read(32), path)  # an empty file cannot be mapped
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse(data, path)._replace(file_size=len(data))
