"""The base model's tensors without torch, to tell whether a copy that an adapter carries is unchanged."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet_worker.lora.errors import BadAdapter
from tercet_worker.models.tensor_names import EMBEDDINGS, LM_HEAD, canonical_name

FORMATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_ROUNDING = {"F32": (0.0, 0.0), "F16": (2.0**-11, 2.0**-25), "BF16": (2.0**-8, 0.0)}  # relative, and absolute
_CHUNK_VALUES = 1 << 20


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == np.uint16:  # bfloat16 is the high half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


class _Stored(NamedTuple):
    path: Path
    offset: int
    format: str
    shape: list[int]


class BaseWeights:
    """safetensors cannot give bfloat16 to numpy, so headers are read here. The engine has checked the files."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._tensors: dict[str, _Stored] = {}
        for path in paths:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                for name, entry in header.items():
                    offset = file.tell() + entry["data_offsets"][0]
                    self._tensors[canonical_name(name)] = _Stored(path, offset, entry["dtype"], entry["shape"])
        if tied := self._tensors.get(LM_HEAD) or self._tensors.get(EMBEDDINGS):
            self._tensors.setdefault(LM_HEAD, tied)
            self._tensors.setdefault(EMBEDDINGS, tied)
        self.names = self._tensors.keys()

    def extra_values(self, rank: int) -> int:
        """The most that PEFT saves beside the projections' LoRA: tables, norms and biases, and LoRA for other parts."""
        return sum(
            (math.prod(shape) if len(shape) < 2 or name.endswith((LM_HEAD, "embed_tokens.weight")) else 0)
            + (rank * sum(shape) if not name.startswith("model.layers.") else 0)
            for name, (_, _, _, shape) in self._tensors.items()
        )

    def matches(self, name: str, format: str, shape: Sequence[int], data: bytes) -> bool:
        """Up to the rounding of a copy that was saved in a narrower format."""
        base = self._tensors.get(name)
        if not (base and base.format in FORMATS and format in FORMATS and base.shape == list(shape)):
            return False
        copy = np.frombuffer(data, FORMATS[format])
        relative, absolute = _ROUNDING["F32" if format == base.format else format]
        try:
            with base.path.open("rb") as file:
                file.seek(base.offset)
                for start in range(0, len(copy), _CHUNK_VALUES):
                    part = to_float32(copy[start : start + _CHUNK_VALUES])
                    if not np.allclose(
                        part, to_float32(np.fromfile(file, FORMATS[base.format], len(part))), relative, absolute
                    ):
                        return False
        except (OSError, ValueError):
            raise BadAdapter(
                f"it has a copy of {name}, and the model's own files cannot be read to compare it"
            ) from None
        return True
