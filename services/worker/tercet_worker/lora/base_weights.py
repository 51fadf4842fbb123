"""The base model's tensors without torch, to tell whether a copy that an adapter carries is unchanged."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tercet.model import checkpoint
from tercet.model.config import ModelConfig
from tercet.model.gguf.source import Order, indices, read_tensors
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
    # What llama.cpp's converter did to it, as in `Changes`.
    rounded: bool = False
    rows: Order = ()
    added: float = 0.0


def _in_safetensors(paths: Iterable[Path]) -> Iterator[tuple[str, _Stored]]:
    """safetensors cannot give bfloat16 to numpy, so headers are read here."""
    for path in paths:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                offset = file.tell() + entry["data_offsets"][0]
                yield canonical_name(name), _Stored(path, offset, entry["dtype"], entry["shape"])


def _in_gguf(folder: Path) -> Iterator[tuple[str, _Stored]]:
    for name, (stored, (rows, _, added, _)) in read_tensors(folder).items():
        yield name, _Stored(stored.path, stored.offset, stored.type, list(stored.shape), True, rows, added)


class BaseWeights:
    """The engine has checked the model's files."""

    def __init__(self, safetensors: Iterable[Path] = (), gguf_folder: Path | None = None) -> None:
        self._tensors = dict(_in_gguf(gguf_folder) if gguf_folder else _in_safetensors(safetensors))
        if tied := self._tensors.get(LM_HEAD) or self._tensors.get(EMBEDDINGS):
            self._tensors.setdefault(LM_HEAD, tied)
            self._tensors.setdefault(EMBEDDINGS, tied)
        self.names = self._tensors.keys()

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        if checkpoint.gguf_parts(model.folder):
            return cls(gguf_folder=model.folder)
        return cls(checkpoint.weight_files(model.folder, model.hf_config))

    def extra_values(self, rank: int) -> int:
        """The most that PEFT saves beside the projections' LoRA: tables, norms and biases, and LoRA for other parts."""
        return sum(
            (math.prod(shape) if len(shape) < 2 or name.endswith((LM_HEAD, "embed_tokens.weight")) else 0)
            + (rank * sum(shape) if not name.startswith("model.layers.") else 0)
            for name, (_, _, _, shape, *_) in self._tensors.items()
        )

    def matches(self, name: str, format: str, shape: Sequence[int], data: bytes) -> bool:
        """Up to the rounding of a copy that was saved in a narrower format."""
        base = self._tensors.get(name)
        if not (base and format in FORMATS and base.shape == list(shape)):
            return False
        if base.format not in FORMATS:
            raise BadAdapter(f"it has a copy of {name}, which cannot be compared with the model's quantized one")
        copy = np.frombuffer(data, FORMATS[format])
        if base.rows:
            copy = copy.reshape(shape[0], -1)[np.argsort(indices(base.rows))].ravel()
        relative, absolute = _ROUNDING["F32" if format == base.format else format]
        if base.rounded:
            relative, absolute = np.add((relative, absolute), _ROUNDING[base.format]) + base.added * 2.0**-23
        try:
            with base.path.open("rb") as file:
                file.seek(base.offset)
                for start in range(0, len(copy), _CHUNK_VALUES):
                    part = to_float32(copy[start : start + _CHUNK_VALUES])
                    own = to_float32(np.fromfile(file, FORMATS[base.format], len(part))) - base.added
                    if not np.allclose(part, own, relative, absolute):
                        return False
        except (OSError, ValueError):
            raise BadAdapter(
                f"it has a copy of {name}, and the model's own files cannot be read to compare it"
            ) from None
        return True
