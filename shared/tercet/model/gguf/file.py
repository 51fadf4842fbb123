"""One model's GGUF file, or all the parts of a split one."""

import math
from array import array
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from tercet.model.gguf import header
from tercet.model.gguf.header import Header
from tercet.model.gguf.source import TensorInfo
from tercet.runtime.errors import StartupError, quoted

FLOAT_TYPES = ("F32", "F16", "BF16")
QUANTIZED_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list of texts"}
_Value = TypeVar("_Value")


class GgufFile:
    def __init__(self, paths: Sequence[Path], has_data: bool) -> None:
        self.parts, self.has_data = list(map(header.read, paths)), has_data
        self.path, self.metadata = paths[0], self.parts[0].metadata
        self.tensors: dict[str, TensorInfo] = {}
        self._asked: set[str] = set()
        for index, part in enumerate(self.parts):
            self._check_place(part, index)
            for tensor in part.tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise StartupError(f"{part.path} repeats the tensor {quoted(tensor.name)}; download it again.")
        if (count := self.get("split.tensors.count", int, len(self.tensors))) != len(self.tensors):
            raise self.error(f"and its parts have {len(self.tensors)} of {count} tensors; download them again")

    def _check_place(self, part: Header, index: int) -> None:
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if (number, count) != (index, len(self.parts)):
            place = f"part {number + 1} of {count}" if type(number) is type(count) is int else "a damaged part"
            raise StartupError(
                f"{part.path} is {place} by its split.no and split.count, but not by its name; "
                "keep the names that end as -00001-of-00002.gguf does."
            )

    def error(self, problem: str) -> StartupError:
        return StartupError(f"{self.path} {problem}.")

    def unsupported(self, key: str, advice: str = "serve the model's safetensors checkpoint") -> StartupError:
        value = self.metadata[key]
        shown = "a list" if isinstance(value, list | array) else quoted(value) if isinstance(value, str) else value
        return self.error(f"sets {quoted(key)} to {shown}, which is not supported; {advice}")

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        """Without a default, the key must be there."""
        self._asked.add(key)
        value: Any = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"lacks the key {key}; convert the model again")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.unsupported(key, f"it must be {_KINDS.get(kind, 'a list of numbers')}")
        return value

    def unread_keys(self, prefix: str) -> list[str]:
        """Those that `get` was never asked for."""
        return [key for key in self.metadata if key.startswith(prefix) and key not in self._asked]

    def check_tensors(self) -> None:
        """Their types are known, and they fill each part exactly, as they would not if one were mislabelled."""
        for tensor in self.tensors.values():
            named = f"{tensor.path} has {quoted(tensor.name)} as {tensor.type}"
            if tensor.type not in FLOAT_TYPES + QUANTIZED_TYPES:
                supported = ", ".join(FLOAT_TYPES + QUANTIZED_TYPES)
                raise StartupError(f"{named}, which is not supported; use a file whose tensors are {supported}.")
            if not tensor.shape or tensor.shape[-1] % tensor.block_values:
                raise StartupError(f"{named}, whose blocks do not fit {list(tensor.shape)}, so it is mislabelled.")
        for part in self.parts:
            _check_layout(part, self.has_data)


def _check_layout(part: Header, has_data: bool) -> None:
    def check_room(tensor: TensorInfo, end: int) -> None:
        if not 0 <= (room := end - tensor.offset) - tensor.nbytes < part.alignment:
            raise StartupError(
                f"{part.path} gives {quoted(tensor.name)} {room} bytes, but {tensor.type} {list(tensor.shape)} takes "
                f"{tensor.nbytes}, so it is mislabelled or damaged; download it again."
            )

    tensors = sorted(part.tensors, key=lambda tensor: tensor.offset)
    for tensor, following in pairwise(tensors):
        check_room(tensor, following.offset)
    if tensors and has_data:
        size = part.file_size
        if cut := next((tensor for tensor in tensors if tensor.offset + tensor.nbytes > size), None):
            sizes = f"{size} of {tensors[-1].offset + tensors[-1].nbytes} bytes"
            raise StartupError(f"{part.path} is cut off in {quoted(cut.name)}, with {sizes}; download it again.")
        check_room(tensors[-1], size)
