"""What the readers of quantized safetensors share. They check headers at once, and values as each tensor is read."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight

FLOATS = "F16", "BF16", "F32"
CHECK_CONFIG = "check that quantization_config belongs to these weights"
Shape = tuple[int, ...]
Block = tuple[int, int]
"""The rows and the columns that share a scale. 0 is all of them."""
BY_TENSOR, BY_ROW = (0, 0), (1, 0)


class FileTensor(NamedTuple):
    name: str
    dtype: str  # as in a safetensors header
    shape: Shape
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * {"16": 2, "32": 4, "64": 8}.get(self.dtype[-2:], 1)

    def with_shape(self, shape: Shape, reason: str) -> "FileTensor":
        if self.shape != shape:
            raise StartupError(
                f"{self.name} is {list(self.shape)}, but {reason} make it {list(shape)}; {CHECK_CONFIG}."
            )
        return self

    def matrix_shape(self) -> tuple[int, int]:
        if len(self.shape) != 2 or not all(self.shape):
            raise StartupError(f"{self.name} is {list(self.shape)}, which is not a matrix; {CHECK_CONFIG}.")
        return self.shape[0], self.shape[1]


class FileTensors(dict[str, FileTensor]):
    """Those that are not yet known to be part of a quantized weight."""

    claimed_bytes = 0

    def claim(self, name: str, *dtypes: str) -> FileTensor:
        if not (tensor := self.pop(name, None)):
            raise StartupError(f"The checkpoint lacks {name}; {CHECK_CONFIG}.")
        if tensor.dtype not in dtypes:
            raise StartupError(f"{name} is {tensor.dtype}, but its format has {' or '.join(dtypes)}; {CHECK_CONFIG}.")
        self.claimed_bytes += tensor.nbytes
        return tensor

    def claim_any(self, name: str, *dtypes: str) -> FileTensor | None:
        """As `claim`, if it is there."""
        return self.claim(name, *dtypes) if name in self else None


class Packed(NamedTuple):
    """A quantized weight, under the name and in the shape that it had before."""

    name: str
    shape: Shape
    read: Callable[[], QuantizedWeight]  # a stack's matrices are end to end
    transposed: bool = False  # the model wants the last two dimensions swapped


class QuantizedFormat(Protocol):
    name: str  # as in `--quantization`

    def find(self, name: str, files: FileTensors) -> Packed | None:
        """If this tensor holds a weight's codes, claim it and the weight's other parts."""


class Grid(NamedTuple):
    """How scales or zero points lie over a matrix, or over a stack of them."""

    stack: Shape
    rows: int
    columns: int
    height: int
    width: int

    @classmethod
    def fit(cls, scales: FileTensor, shape: Shape, *blocks: Block) -> "Grid":
        """The first of `blocks` that gives a weight of this `shape` so many scales."""
        *stack, rows, columns = shape
        grids = [
            cls(tuple(stack), rows, columns, height or rows, min(width or columns, columns)) for height, width in blocks
        ]
        for grid, block in zip(grids, blocks, strict=True):
            if _same_layout(scales.shape, grid.shape) or (block == BY_TENSOR and math.prod(scales.shape) == 1):
                return grid
        height, width = grids[0].height, grids[0].width
        groups = f"groups of {width}" if height == 1 else f"blocks of {height} by {width}"
        raise StartupError(
            f"{scales.name} is {list(scales.shape)}, but {groups} in a weight of {list(shape)} "
            f"make it {list(grids[0].shape)}; {CHECK_CONFIG}."
        )

    @property
    def shape(self) -> Shape:
        return *self.stack, -(-self.rows // self.height), -(-self.columns // self.width)

    def groups(self, values: Tensor) -> Groups:
        """Each row gets a copy of its block's values."""
        grid = values.reshape(()).expand(self.shape) if values.numel() == 1 else values.reshape(self.shape)
        if self.height > 1:
            grid = grid[..., torch.arange(self.rows) // self.height, :]
        return Groups(grid.flatten(0, -2).contiguous(), self.width)

    def scales(self, tensor: FileTensor) -> Groups:
        """Those that are stored as bytes are powers of two."""
        values, size = self.groups(tensor.read())
        return Groups(values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values, size)


def _same_layout(found: Sequence[int], expected: Sequence[int]) -> bool:
    """Makers differ in which dimensions of size 1 they keep."""
    if len(found) == len(expected):
        return found == expected
    return [size for size in found if size != 1] == [size for size in expected if size != 1]


def whole_number(value: object, setting: str, allowed: Collection[int]) -> int:
    if type(value) is not int or value not in allowed:
        raise unsupported(f"{setting} {value!r}")
    return value


def group_block(size: object, format: str) -> Block:
    """From a `group_size`, where -1 is a whole row."""
    return BY_ROW if size == -1 else (1, whole_number(size, f"{format} with a group_size of", range(1, 1 << 31)))


def block_structure(value: object, format: str) -> Block:
    match value:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise unsupported(f"{format} blocks of {value}")


def unsupported(what: str) -> StartupError:
    return StartupError(
        f"Weights in {what} are not supported; give the model's 16-bit checkpoint, "
        "or one in compressed-tensors, FP8, NVFP4, AWQ, GPTQ or GGUF."
    )
