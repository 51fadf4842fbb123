"""What all checkpoints have in common, whatever their files' format: names, checks and a fingerprint."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight, Weight, widen
from tercet_worker.layers.weights import missing_tensor, unused_tensor, wrong_shape
from tercet_worker.loading.cache_scales import is_cache_scale
from tercet_worker.quantization.columns import transpose

_log = logging.getLogger(__name__)
_CHECKSUM_WIDTH = 509  # a prime, so that it lines up with no matrix
_HIGHEST_FINITE_CODE = {"fp8_e4m3": 0x7E, "fp8_e5m2": 0x7B}  # without its sign


@dataclass(frozen=True)
class StoredTensor:
    """One of a model's tensors. If it is quantized, a file may hold it in several parts."""

    name: str  # as the file has it
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if it is quantized
    nbytes: int  # on disk, with any scales
    read: Callable[[], Weight]
    """A `QuantizedWeight` has the last dimension as its columns, and all the others as its rows."""
    transposed: bool = False  # the model wants the last two dimensions of a quantized stack swapped
    optional: bool = False  # it is not listed, and need not be taken

    @property
    def is_weight(self) -> bool:
        """What is not is a mask or a list of positions, which old checkpoints saved."""
        return self.dtype is None or self.dtype.is_floating_point


class StoredWeights:
    """A `Checkpoint` that is read one tensor at a time, so that loading never holds a second copy of the model."""

    def __init__(
        self, tensors: Mapping[str, StoredTensor], quantization: str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """`tensors` go by transformers' names, and `quantization` is their format's name in `--quantization`."""
        self.on_read: Callable[[int], object] = lambda _: None  # told the size of each tensor that is taken
        self._unread = {name: stored for name, stored in tensors.items() if not stored.optional}
        self._optional = {name: stored for name, stored in tensors.items() if stored.optional}
        self._checksums: dict[str, bytes] = {}
        self._widened: list[str] = []
        counts = Counter[torch.dtype | None]()
        for name, stored in tensors.items():
            if stored.is_weight and not is_cache_scale(name):
                counts[stored.dtype] += math.prod(stored.shape)
        self.quantization, self.num_values, self.num_quantized = quantization, counts.total(), counts[None]
        self.quantized_bytes = sum(stored.nbytes for stored in tensors.values() if stored.dtype is None)
        commonest = max(filter(None, counts), key=counts.__getitem__, default=torch.bfloat16)
        if self.num_quantized and commonest == torch.float32:
            commonest = torch.bfloat16
        self.dtype = dtype or commonest  # to serve in, and to widen to

    @property
    def names(self) -> Collection[str]:
        return self._unread.keys()

    def holds(self, name: str) -> bool:
        return name in self._unread or name in self._optional

    @property
    def has_cache_scales(self) -> bool:
        return any(map(is_cache_scale, self._optional))

    def subset(self, wanted: Callable[[str], bool]) -> "StoredWeights":
        """Of the tensors with such names. Taking one from either leaves it in the other."""
        tensors = {name: stored for name, stored in (self._unread | self._optional).items() if wanted(name)}
        return StoredWeights(tensors, self.quantization, self.dtype)

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        renamed: dict[str, StoredTensor] = {}
        for name, stored in (self._unread | self._optional).items():
            if (new := new_name(name)) in renamed:
                raise StartupError(f"The checkpoint has both {renamed[new].name} and {name}; save the model again.")
            if new is not None:
                renamed[new] = stored
        self._unread.clear()
        self._optional.clear()
        for name, stored in renamed.items():
            self._table_of(stored)[name] = stored

    def _table_of(self, stored: StoredTensor) -> dict[str, StoredTensor]:
        return self._optional if stored.optional else self._unread

    def shape_of(self, name: str) -> tuple[int, ...]:
        shape = (stored := self._find(name)).shape
        return (*shape[:-2], shape[-1], shape[-2]) if stored.transposed else shape

    def are_equal(self, first: str, second: str) -> bool:
        one, other = (self._find(name).read() for name in (first, second))
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return torch.equal(one, other)
        return _checksum(one) == _checksum(other)

    def _find(self, name: str) -> StoredTensor:
        if not (stored := self._unread.get(name) or self._optional.get(name)):
            raise missing_tensor(name)
        return stored

    def _take(self, name: str) -> Weight:
        stored = self._find(name)
        if isinstance(weight := stored.read(), QuantizedWeight):
            _check_finite(stored.name, weight)
        del self._table_of(stored)[name]
        self._checksums[name] = _checksum(weight)
        self.on_read(math.prod(stored.shape) if stored.is_weight and not is_cache_scale(name) else 0)
        return weight

    def read(self, name: str) -> Tensor:
        stored, weight = self._find(name), self._take(name)
        if isinstance(weight, Tensor):
            return weight
        self._widened.append(stored.name)
        tensor = widen(weight, self.dtype if len(stored.shape) > 1 else torch.float32).view(stored.shape)
        return tensor.mT if stored.transposed else tensor

    def take(self, name: str, *shape: int) -> Tensor:
        if (tensor := self.read(name)).shape != shape:
            raise wrong_shape(name, tensor.shape, shape)
        return tensor

    def take_weight(self, name: str, rows: int, columns: int) -> Weight:
        if (shape := self._find(name).shape) != (rows, columns):
            raise wrong_shape(name, shape, (rows, columns))
        return self._take(name)

    def take_stack(self, name: str, count: int, rows: int, columns: int, transposed: bool) -> Iterator[Weight]:
        wanted = (count, columns, rows) if transposed else (count, rows, columns)
        if (shape := self.shape_of(name)) != wanted:
            raise wrong_shape(name, shape, wanted)
        stored, stack = self._find(name), self._take(name)
        if isinstance(stack, Tensor):
            return iter((stack.mT if transposed else stack).unbind())
        height = stored.shape[1]
        matrices = (stack[first : first + height] for first in range(0, count * height, height))
        return matrices if stored.transposed == transposed else (transpose(one, stored.name) for one in matrices)

    def discard(self, *suffixes: str) -> None:
        for name in [name for name in self._unread if name.endswith(suffixes)]:
            del self._unread[name]

    @property
    def checksums(self) -> dict[str, str]:
        """Of the tensors taken so far, in hex."""
        return {name: checksum.hex() for name, checksum in self._checksums.items()}

    def merge(self, checksums: Mapping[str, str], unread: Collection[str]) -> None:
        """Count what another stage of a pipeline has taken or discarded, given its `checksums` and its `names`."""
        self._checksums |= {name: bytes.fromhex(checksum) for name, checksum in checksums.items()}
        for name in self._unread.keys() - unread:
            del self._unread[name]

    def finish(self) -> str:
        """Check that every weight was used, and return a digest made from a checksum of each."""
        if unused := [name for name in self.names if self._unread[name].is_weight]:
            raise unused_tensor(min(unused))
        if self._widened:
            _log.warning(
                "Widened %d quantized tensors, such as %s: only a native model's matrices stay as small as on disk",
                *(len(self._widened), self._widened[0]),
            )
        checksums = b"".join(name.encode() + checksum for name, checksum in sorted(self._checksums.items()))
        return hashlib.sha256(checksums).hexdigest()[:32]


def _check_finite(name: str, weight: QuantizedWeight) -> None:
    """One NaN would spoil every answer, and a kernel that decodes by bits would take it for a large number."""
    damaged = "download the checkpoint again, or quantize the model again"
    for values, _ in (*weight.scales, *weight.offsets):
        if values.is_floating_point() and not all(part.float().isfinite().all() for part in values.split(4096)):
            raise StartupError(f"{name} has scales that are NaN or infinite; {damaged}.")
    highest = _HIGHEST_FINITE_CODE.get(weight.code_type)
    if highest and (weight.codes.view(torch.int8).max() > highest or weight.codes.max() > 0x80 + highest):
        raise StartupError(f"{name} has FP8 values that are NaN or infinite; {damaged}.")


def _checksum(weight: Weight) -> bytes:
    """Hashing every byte would slow a start. With the bytes laid out as a grid of words, the sums of its rows and of
    its columns come at the speed of memory, and show both an edit to any value and a change of order."""
    if isinstance(weight, QuantizedWeight):
        zeros, inputs = weight.zero_point, weight.column_inputs
        factors = [*weight.scales, *weight.offsets, *([zeros] if isinstance(zeros, Groups) else [])]
        tensors = [weight.codes, *(values for values, _ in factors), *([] if inputs is None else [inputs])]
        meaning = weight.code_type, weight.table, len(weight.scales), [size for _, size in factors]
        summary = meaning, zeros if isinstance(zeros, int) else None, list(map(_checksum, tensors))
        return hashlib.sha256(repr(summary).encode()).digest()
    raw = weight.reshape(-1).contiguous().view(torch.uint8).numpy()
    whole = len(raw) - len(raw) % (8 * _CHECKSUM_WIDTH)
    grid = raw[:whole].view("<u8").reshape(-1, _CHECKSUM_WIDTH)
    parts = [str(weight.dtype).encode(), grid.sum(0).tobytes(), grid.sum(1).tobytes(), raw[whole:].tobytes()]
    return hashlib.sha256(b"".join(parts)).digest()
