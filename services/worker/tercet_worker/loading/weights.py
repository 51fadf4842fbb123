"""The sources of weights: a safetensors checkpoint, or random numbers."""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tercet.model.checkpoint import weight_files
from tercet.runtime.errors import StartupError
from tercet_worker.layers.weights import missing_tensor
from tercet_worker.loading.checkpoint import StoredTensor, StoredWeights
from tercet_worker.quantization.base import unsupported
from tercet_worker.quantization.registry import format_of

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_STATED_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_WEIGHT_ENDINGS = ("weight", "weight_packed", "_blocks")
# Activations and the cache are never quantized here.
_UNUSED_SCALES = (
    *(f".{part}_scale" for part in ("input", "output", "q", "k", "v", "kv", "prob")),
    *("activation_scale", ".input_scale_ub", "_zero_point"),
)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError):
        raise StartupError(f"{path} is missing or cut off; download it again.") from None


class _Stored(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: list[int]

    def read(self) -> Tensor:
        # Opened anew each time: pages of a file that stays mapped would count towards the process's memory.
        with _open(self.path) as file:
            tensor: Tensor = file.get_tensor(self.name)
        return tensor


def _list_tensors(paths: Sequence[Path]) -> dict[str, _Stored]:
    tensors = {}
    for path in paths:
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(name)
                tensors[name] = _Stored(path, name, header.get_dtype(), header.get_shape())
    return tensors


class SafetensorsWeights(StoredWeights):
    def __init__(self, folder: Path, hf_config: Mapping[str, Any]) -> None:
        format, files, tensors = format_of(hf_config), _list_tensors(weight_files(folder, hf_config)), {}
        dtypes = {name: stored.dtype for name, stored in files.items()}

        def widened(codes: _Stored, scales: _Stored) -> Tensor:
            assert format
            return format.dequantize(codes.name, codes.read(), scales.read(), self.dtype)

        for name, stored in list(files.items()):
            if format and (found := format.match(name, stored.shape, dtypes)):
                if not (scales := files.pop(found[1], None)):
                    raise missing_tensor(found[1])
                shape = (*stored.shape[:-1], stored.shape[-1] * format.values_per_byte)
                read = partial(widened, files.pop(name), scales)
                tensors[found[0]] = StoredTensor(name, shape, None, math.prod(stored.shape), read)
        for name, stored in files.items():
            if format and name.endswith(_UNUSED_SCALES):
                continue
            if stored.dtype not in _DTYPES and (stored.dtype.startswith("F") or name.endswith(_WEIGHT_ENDINGS)):
                raise unsupported(f"bare {stored.dtype} (such as {name})")
            dtype = _DTYPES.get(stored.dtype, torch.int64)
            tensors[name] = StoredTensor(name, tuple(stored.shape), dtype, 0, stored.read)
        # transformers casts to the stated dtype; widening to float32 would change no value.
        stated = _STATED_DTYPES.get(str(hf_config.get("dtype") or hf_config.get("torch_dtype")))
        super().__init__(tensors, dtype=stated)


class DummyWeights:
    """For measuring speed. Each tensor is a function of its name, so every rank and every worker makes the same."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.names: list[str] = []
        self.num_values = 0  # taken so far

    def take(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        self.num_values += tensor.numel()
        return tensor.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)

    take_weight = take

    def discard(self, *suffixes: str) -> None:
        pass
