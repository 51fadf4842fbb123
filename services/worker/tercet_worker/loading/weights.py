"""The sources of weights: a safetensors checkpoint, or random numbers."""

import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tercet.model.checkpoint import weight_files
from tercet.runtime.errors import StartupError
from tercet_worker.layers.weights import missing_tensor, unused_tensor, wrong_shape
from tercet_worker.quantization.base import QuantizedFormat, unsupported
from tercet_worker.quantization.registry import format_of

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_STATED_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_WEIGHT_ENDINGS = ("weight", "weight_packed", "_blocks")
_CHECKSUM_WIDTH = 509  # a prime, so that it lines up with no matrix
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
    scales: "_Stored | None" = None  # if it is quantized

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


class SafetensorsWeights:
    """A `Checkpoint` that is read one tensor at a time, so that loading never holds a second copy of the model.

    It looks as if it were not quantized: scales are hidden, and tensors have their plain names and shapes.
    """

    def __init__(self, folder: Path, hf_config: Mapping[str, Any]) -> None:
        self.on_read: Callable[[int], object] = lambda _: None  # told the size of each tensor that is taken
        self._format = format_of(hf_config)
        self._unread = _list_tensors(weight_files(folder, hf_config))
        self._checksums: dict[str, bytes] = {}
        num_quantized, plain = self._pair_with_scales(self._format) if self._format else 0, Counter[str]()
        for name, stored in self._unread.items():
            if stored.dtype in _DTYPES:
                plain[stored.dtype] += math.prod(stored.shape)
            elif not stored.scales and (stored.dtype.startswith("F") or name.endswith(_WEIGHT_ENDINGS)):
                raise unsupported(f"bare {stored.dtype} (such as {name})")
        self.num_values = num_quantized + plain.total()
        dtype = _DTYPES[max(plain, key=plain.__getitem__, default="BF16")]
        if num_quantized and dtype == torch.float32:
            dtype = torch.bfloat16
        # The dtype to serve in. transformers casts to the stated one; widening to float32 would change no value.
        self.dtype = _STATED_DTYPES.get(str(hf_config.get("dtype") or hf_config.get("torch_dtype")), dtype)

    def _pair_with_scales(self, format: QuantizedFormat) -> int:
        """Returns the number of quantized values."""
        num_bytes, dtypes = 0, {name: stored.dtype for name, stored in self._unread.items()}
        for name, stored in list(self._unread.items()):
            if found := format.match(name, stored.shape, dtypes):
                plain_name, scales_name = found
                if not (scales := self._unread.pop(scales_name, None)):
                    raise missing_tensor(scales_name)
                self._unread[plain_name] = self._unread.pop(name)._replace(scales=scales)
                num_bytes += math.prod(stored.shape)
        self.discard(*_UNUSED_SCALES)
        return num_bytes * format.values_per_byte

    @property
    def names(self) -> list[str]:
        return list(self._unread)

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        renamed: dict[str, _Stored] = {}
        for name, stored in self._unread.items():
            if (new := new_name(name)) in renamed:
                raise StartupError(f"The checkpoint has both {renamed[new].name} and {name}; save the model again.")
            if new is not None:
                renamed[new] = stored
        self._unread = renamed

    def are_equal(self, first: str, second: str) -> bool:
        return torch.equal(self._peek(first), self._peek(second))

    def _peek(self, name: str) -> Tensor:
        if not (stored := self._unread.get(name)):
            raise missing_tensor(name)
        if self._format and stored.scales:
            return self._format.dequantize(name, stored.read(), stored.scales.read(), self.dtype)
        return stored.read()

    def read(self, name: str) -> Tensor:
        tensor = self._peek(name)
        del self._unread[name]
        self._checksums[name] = _checksum(values := tensor.flatten())
        self.on_read(len(values) if tensor.is_floating_point() else 0)
        return tensor

    def take(self, name: str, *shape: int) -> Tensor:
        if (tensor := self.read(name)).shape != shape:
            raise wrong_shape(name, tensor.shape, shape)
        return tensor

    def discard(self, *suffixes: str) -> None:
        self._unread = {name: stored for name, stored in self._unread.items() if not name.endswith(suffixes)}

    def finish(self) -> str:
        """Check that every weight was used, and return a digest made from a checksum of each."""
        # What is not a float is a mask or a list of positions, which old checkpoints saved.
        if unused := [name for name, stored in self._unread.items() if stored.dtype in _DTYPES or stored.scales]:
            raise unused_tensor(min(unused))
        checksums = b"".join(name.encode() + checksum for name, checksum in sorted(self._checksums.items()))
        return hashlib.sha256(checksums).hexdigest()[:32]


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

    def discard(self, *suffixes: str) -> None:
        pass


def _checksum(values: Tensor) -> bytes:
    """Hashing every byte would slow a start. With the bytes laid out as a grid of words, the sums of its rows and of
    its columns come at the speed of memory, and show both an edit to any value and a change of order."""
    raw = values.contiguous().view(torch.uint8).numpy()
    whole = len(raw) - len(raw) % (8 * _CHECKSUM_WIDTH)
    grid = raw[:whole].view("<u8").reshape(-1, _CHECKSUM_WIDTH)
    parts = [str(values.dtype).encode(), grid.sum(0).tobytes(), grid.sum(1).tobytes(), raw[whole:].tobytes()]
    return hashlib.sha256(b"".join(parts)).digest()
