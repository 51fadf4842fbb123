"""Reads the start of a GGUF file: its metadata, and where its tensors are."""

import math
import struct
from array import array
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from tercet.model.checkpoint import locate_errors
from tercet.model.gguf.source import TensorInfo
from tercet.runtime.errors import StartupError, quoted

_MAX_HEADER_BYTES = 64 << 20
_MAX_ENTRIES, _MAX_ITEMS, _MAX_DIMENSIONS = 1 << 14, 1 << 22, 4
_LENGTH = struct.Struct("<Q")
_TYPES = {kind.value: kind for kind in GGMLQuantizationType}
_OTHER_FILES = {
    b"version https://git-lfs": "is a Git LFS pointer, and not the file; run git lfs pull",
    b"<": "is a web page, and not the file; download it from its /resolve/ address",
}


class CutOff(StartupError):
    """The file ends within its header."""


class Header(NamedTuple):
    path: Path
    metadata: dict[str, Any]  # a list of numbers is an `array`
    tensors: list[TensorInfo]
    alignment: int
    file_size: int


class _Reader(GGUFReader):
    """It bounds every count, reads an array in one piece where its base takes seconds, and touches no tensor's data."""

    def __init__(self, path: Path) -> None:
        self.path, self.place = path, "its counts"
        self.metadata: dict[str, Any] = {}
        self.infos: list[TensorInfo] = []
        try:
            super().__init__(path)
        except (ValueError, KeyError) as error:
            raise self._damaged(str(error)[:200]) from None

    def _damaged(self, cause: str) -> StartupError:
        return StartupError(f"{self.path} cannot be read at {self.place} ({cause}); download it again.")

    def _overrun(self, end: int) -> StartupError:
        if end > _MAX_HEADER_BYTES:
            return self._damaged(f"its header would be over {_MAX_HEADER_BYTES >> 20} MiB")
        return CutOff(f"{self.path} is cut off in its header, at {self.place}; download it again.")

    def _bounded(self, count: Any, most: int, what: str) -> int:
        if count > most:
            raise self._damaged(f"it claims {count} {what}")
        return int(count)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if (end := offset + np.dtype(dtype).itemsize * int(count)) > min(len(self.data), _MAX_HEADER_BYTES):
            raise self._overrun(end)
        return super()._get(offset, dtype, count, override_order)

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        """And where they end."""
        data, texts = self.data.data[:_MAX_HEADER_BYTES], []
        for _ in range(count):
            start = offset + _LENGTH.size
            if start > len(data) or (offset := start + _LENGTH.unpack_from(data, offset)[0]) > len(data):
                raise self._overrun(max(start, offset))
            texts.append(str(data[start:offset], "utf-8"))
        return texts, offset

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess == GGUFEndian.BIG:
            raise StartupError(f"{self.path} is big-endian, which is not supported; use a little-endian file.")
        self._bounded(self.fields["GGUF.tensor_count"].contents(), _MAX_ENTRIES, "tensors")
        for _ in range(self._bounded(count, _MAX_ENTRIES, "keys")):
            [key], end = self._strings(offs, 1)
            self.place = quoted(key)
            if self._get(end, np.uint32)[0] == GGUFValueType.ARRAY:
                self.metadata[key], offs = self._array(end + 4)
            else:
                offs = super()._build_fields(offs, 1)
                self.metadata[key] = _scalar(self.fields[key])
        self.place = "its list of tensors"
        return offs

    def _array(self, offset: int) -> tuple[Any, int]:
        """And where it ends."""
        kind = GGUFValueType(self._get(offset, np.uint32)[0])
        count, offset = self._bounded(self._get(offset + 4, np.uint64)[0], _MAX_ITEMS, "items"), offset + 12
        if kind == GGUFValueType.STRING:
            return self._strings(offset, count)
        if kind == GGUFValueType.ARRAY:
            raise self._damaged("it is a list of lists")
        values = self._get(offset, self.gguf_scalar_to_np[kind], count)
        return array(values.dtype.char.replace("?", "B"), values.tobytes()), offset + values.nbytes

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            *_, sizes, [number], [offset] = field.parts
            self.place = quoted(field.name)
            self._bounded(len(sizes), _MAX_DIMENSIONS, "dimensions")
            shape, kind = tuple(sizes.tolist()[::-1]), _TYPES.get(number)
            name, (values, size) = (f"type {number}", (1, 1)) if kind is None else (kind.name, GGML_QUANT_SIZES[kind])
            offset, nbytes = int(start_offs) + int(offset), math.prod(shape) // values * size
            self.infos.append(TensorInfo(self.path, field.name, name, shape, offset, nbytes, values))


def _scalar(field: ReaderField) -> Any:
    """A float32 becomes the decimal that was rounded to it: 0.6, and not 0.6000000238."""
    return float(str(field.parts[-1][0])) if field.types == [GGUFValueType.FLOAT32] else field.contents()


def read(path: Path) -> Header:
    with locate_errors(path), path.open("rb") as file:
        start = file.read(32)
    if not start.startswith(b"GGUF"):
        unknown = "is not a GGUF file; give one, or a model's folder" if start else "is empty; download it again"
        cause = next((cause for opening, cause in _OTHER_FILES.items() if start.startswith(opening)), unknown)
        raise StartupError(f"{path} {cause}.")
    with locate_errors(path):
        reader = _Reader(path)
    return Header(path, reader.metadata, reader.infos, int(reader.alignment), len(reader.data))
