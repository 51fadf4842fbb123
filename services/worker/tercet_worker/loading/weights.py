"""The sources of weights: a safetensors checkpoint, or random numbers."""

import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tercet.model.checkpoint import weight_files
from tercet.runtime.errors import StartupError
from tercet_worker.loading.cache_scales import claim_cache_scales
from tercet_worker.loading.checkpoint import StoredTensor, StoredWeights
from tercet_worker.quantization.base import CHECK_CONFIG, FileTensor, FileTensors, QuantizedFormat, unsupported
from tercet_worker.quantization.registry import format_of

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_STATED_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_MAX_HEADER_BYTES = 100_000_000  # the format's limit
_BYTES_PER_ENTRY = 16 << 10  # they take about as long to load as a header's entry does to parse, times ten
_WEIGHT_ENDINGS = ("weight", "weight_packed", "_blocks", "_proj")
# They say how another engine rounds activations, or a cache of another kind.
_UNUSED_SCALES = (
    *(
        f".{part}_{kind}"
        for part in ("input", "output", "q", "k", "v", "kv", "prob")
        for kind in ("scale", "zero_point", "global_scale")
    ),
    *("activation_scale", "_input_scale", ".input_scale_ub", "k_proj.k_bias", "v_proj.v_bias"),
)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError):
        cause = f"cut off within {name}" if (name := _first_incomplete(path)) else "missing or cut off"
        raise StartupError(f"{path} is {cause}; download it again.") from None


def _first_incomplete(path: Path) -> str | None:
    """The library does not say which tensor a file ends in, but its header shows it."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as file:
        size = path.stat().st_size
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size, _MAX_HEADER_BYTES)))
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        return str(min((end, name) for end, name in ends if file.tell() + end > size)[1])
    return None


class _File:
    """Pages of a file that stays mapped count towards the process's memory, and each opening parses the whole header.
    So it is closed whenever so much has been read that opening it again takes little time in comparison."""

    def __init__(self, path: Path, num_tensors: int) -> None:
        self._path, self._bytes_per_opening = path, num_tensors * _BYTES_PER_ENTRY
        self._opened: Any = None
        self._bytes_read = 0

    def read(self, name: str) -> Tensor:
        self._opened = self._opened or _open(self._path)
        tensor: Tensor = self._opened.get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read >= self._bytes_per_opening:
            self._opened, self._bytes_read = None, 0
        return tensor


def _list_tensors(paths: Sequence[Path]) -> FileTensors:
    tensors = FileTensors()
    for path in paths:
        with _open(path) as file:
            reader = _File(path, len(names := file.keys()))
            for name in names:
                header, read = file.get_slice(name), partial(reader.read, name)
                tensors[name] = FileTensor(name, header.get_dtype(), tuple(header.get_shape()), read)
    return tensors


def _claim_quantized(format: QuantizedFormat, files: FileTensors) -> dict[str, StoredTensor]:
    """Takes out of `files` every part of a quantized weight, and the scales that are of no use."""
    tensors = {}
    for name in [name for name in files if name.endswith(_UNUSED_SCALES)]:
        del files[name]
    for name in sorted(files):  # codes come before their scales
        before = files.claimed_bytes
        if name in files and (packed := format.find(name, files)):
            if packed.name in files:
                raise StartupError(f"The checkpoint has both {packed.name} and {name}; save the model again.")
            size = files.claimed_bytes - before
            tensors[packed.name] = StoredTensor(name, packed.shape, None, size, packed.read, packed.transposed)
    for name, stored in list(files.items()):
        module, _, part = name.rpartition(".")
        if f"{module}.weight" not in tensors:
            continue
        if part != "bias":  # such as a scale of each input, without which the answers would be wrong
            raise unsupported(f"{format.name} with a {part} (such as {name})")
        if format.name == "gptq" and not stored.read().any():  # AutoGPTQ gives every module one
            tensors[name] = replace(_plain(files.pop(name), format), optional=True)
    return tensors


def _plain(stored: FileTensor, format: QuantizedFormat | None) -> StoredTensor:
    name, dtype, shape, read = stored
    if dtype not in _DTYPES and (dtype.startswith("F") or name.endswith(_WEIGHT_ENDINGS)):
        if format:
            raise StartupError(f"{name} is {dtype}, which is no weight in the {format.name} format; {CHECK_CONFIG}.")
        raise unsupported(f"bare {dtype} with no quantization_config (such as {name})")
    return StoredTensor(name, shape, _DTYPES.get(dtype, torch.int64), stored.nbytes, read)


class SafetensorsWeights(StoredWeights):
    """A quantized weight has the name and the shape that it had before, and its other parts are hidden."""

    def __init__(self, folder: Path, hf_config: Mapping[str, Any]) -> None:
        format, files = format_of(hf_config), _list_tensors(weight_files(folder, hf_config))
        scales = claim_cache_scales(hf_config, files) if format else {}
        tensors = _claim_quantized(format, files) if format else {}
        for name, (saved, _, shape, read) in scales.items():
            tensors[name] = StoredTensor(saved, shape, torch.float32, 0, read, optional=True)
        tensors |= {name: _plain(stored, format) for name, stored in files.items()}
        # transformers casts to the stated dtype; widening to float32 would change no value.
        stated = _STATED_DTYPES.get(str(hf_config.get("dtype") or hf_config.get("torch_dtype")))
        super().__init__(tensors, format.name if format else None, stated)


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
