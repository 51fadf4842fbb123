"""Reads a safetensors checkpoint one tensor at a time, so that loading never holds a second copy of the model."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tercet.model.checkpoint import weight_files
from tercet.runtime.errors import StartupError
from tercet_worker.models.base import WeightSource
from tercet_worker.quantization.formats import quantization_of, unsupported, widen_fp8, widen_mxfp4

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_FP8 = ("F8_E4M3", "F8_E5M2")
_STATED_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_CHECKSUM_WIDTH = 509  # a prime, so that it lines up with no matrix
# Activations and the cache are never quantized here.
_UNUSED_SCALES = (
    *(f".{part}_scale" for part in ("input", "output", "q", "k", "v", "kv", "prob")),
    *("activation_scale", ".input_scale_ub", "_zero_point"),
)


def lacking(name: str) -> StartupError:
    return StartupError(f"The checkpoint lacks {name}; check that its config.json belongs to its weights.")


def left_over(name: str) -> StartupError:
    return StartupError(f"The model has no use for {name}; check that config.json belongs to it.")


def misshapen(name: str, found: Sequence[int], expected: Sequence[int]) -> StartupError:
    return StartupError(f"{name} is {list(found)}, but config.json makes it {list(expected)}; mend one of them.")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError):
        raise StartupError(f"{path} is missing or cut off; download it again.") from None


class _Stored(NamedTuple):
    path: Path
    name: str
    format: str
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


class Weights:
    """A checkpoint as if it were not quantized: scales are hidden, and tensors have their widened names and shapes."""

    num_values: int
    dtype: torch.dtype
    """The 16- or 32-bit format to serve in."""

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        self.on_read: Callable[[int], object] = lambda _: None  # told the size of each tensor that is taken
        self._quantization = quantization_of(config)
        self._unread = _list_tensors(weight_files(folder, config))
        self._scales: dict[str, _Stored] = {}
        self._digests: dict[str, bytes] = {}
        if self._quantization:
            self._pair_with_scales(self._quantization.kind)

        plain, self.num_values = Counter[str](), 0
        for name, stored in self._unread.items():
            size = math.prod(stored.shape)
            if name in self._scales:
                self.num_values += size if stored.format in _FP8 else 2 * size
            elif stored.format in _DTYPES:
                plain[stored.format] += size
            elif stored.format.startswith("F") or name.endswith(("weight", "weight_packed", "_blocks")):
                raise unsupported(f"bare {stored.format} (such as {name})")
        self.num_values += plain.total()
        self.dtype = _DTYPES[max(plain, key=plain.__getitem__, default="BF16")]
        if self._scales and self.dtype == torch.float32:
            self.dtype = torch.bfloat16
        # transformers casts to the stated format. Widening to float32 would change no value.
        self.dtype = _STATED_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), self.dtype)

    def _pair_with_scales(self, kind: str) -> None:
        for name, stored in list(self._unread.items()):
            if kind == "mxfp4" and name.endswith("_blocks") and stored.format == "U8":
                name = name.removesuffix("_blocks")
                self._unread[name] = self._unread.pop(stored.name)
                scales = f"{name}_scales"
            elif kind == "fp8" and stored.format in _FP8 and len(stored.shape) > 1:
                # Despite its name, `scale_inv` multiplies too.
                scales = f"{name}_scale_inv" if f"{name}_scale_inv" in self._unread else f"{name}_scale"
            else:
                continue
            if scales not in self._unread:
                raise lacking(scales)
            self._scales[name] = self._unread.pop(scales)
            if (self._scales[name].format == "U8") != (kind == "mxfp4"):
                raise unsupported(f"{kind.upper()} with {self._scales[name].format} scales")
        for suffix in _UNUSED_SCALES:
            self.discard(suffix)

    @property
    def names(self) -> list[str]:
        """Of the tensors that are neither taken nor discarded yet."""
        return list(self._unread)

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """None discards a tensor."""
        unread, scales = dict[str, _Stored](), dict[str, _Stored]()
        for name, stored in self._unread.items():
            if (new := new_name(name)) in unread:
                raise StartupError(f"The checkpoint has both {unread[new].name} and {name}; save the model again.")
            if new is not None:
                unread[new] = stored
                if name in self._scales:
                    scales[new] = self._scales[name]
        self._unread, self._scales = unread, scales

    def are_equal(self, first: str, second: str) -> bool:
        """Takes neither."""
        return torch.equal(self._widened(first), self._widened(second))

    def _widened(self, name: str) -> Tensor:
        if name not in self._unread:
            raise lacking(name)
        tensor = self._unread[name].read()
        if not (self._quantization and (scales := self._scales.get(name))):
            return tensor
        if self._quantization.kind == "mxfp4":
            return widen_mxfp4(name, tensor, scales.read(), self.dtype)
        return widen_fp8(name, tensor, scales.read(), self._quantization.block, self.dtype)

    def read(self, name: str) -> Tensor:
        """As `take`, for a caller that checks the shape itself."""
        tensor = self._widened(name)
        del self._unread[name]
        self._digests[name] = _checksum(values := tensor.flatten())
        self.on_read(len(values) if tensor.is_floating_point() else 0)
        return tensor

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor may be a view of the file, to be copied and dropped."""
        if (tensor := self.read(name)).shape != shape:
            raise misshapen(name, tensor.shape, shape)
        return tensor

    def discard(self, suffix: str) -> None:
        self._unread = {name: stored for name, stored in self._unread.items() if not name.endswith(suffix)}

    def finish(self) -> str:
        """Check that every weight was used, and return a fingerprint made from a checksum of each."""
        # What is not a float is a mask or a list of positions, which old checkpoints saved.
        if unused := [
            name for name, stored in self._unread.items() if stored.format in _DTYPES or name in self._scales
        ]:
            raise left_over(min(unused))
        digest = hashlib.sha256()
        for name, checksum in sorted(self._digests.items()):
            digest.update(name.encode() + checksum)
        return digest.hexdigest()[:32]


def names_in(weights: WeightSource) -> list[str]:
    """Empty for random weights, which have any tensor that is asked for."""
    return weights.names if isinstance(weights, Weights) else []


def discard_outside(weights: WeightSource, prefix: str) -> None:
    """For a checkpoint with heads for other tasks. A tensor left over under `prefix` is still a mistake."""
    for name in names_in(weights):
        if not name.startswith(prefix):
            weights.discard(name)


def _checksum(values: Tensor) -> bytes:
    """Hashing every byte would slow a start. With the bytes laid out as a grid of words, the sums of its rows and of
    its columns come at the speed of memory, and show both an edit to any value and a change of order."""
    raw = values.contiguous().view(torch.uint8).numpy()
    whole = len(raw) - len(raw) % (8 * _CHECKSUM_WIDTH)
    grid = raw[:whole].view("<u8").reshape(-1, _CHECKSUM_WIDTH)
    parts = [str(values.dtype).encode(), grid.sum(0).tobytes(), grid.sum(1).tobytes(), raw[whole:].tobytes()]
    return hashlib.sha256(b"".join(parts)).digest()
