"""Reads a layer's routed experts from any of the layouts that checkpoints have, and takes this rank's part of them."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import ParallelGroup, Partition
from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertMatrices, ExpertOperations
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.layers.weights import Checkpoint, WeightLoader
from tercet_worker.quantization.columns import take_inputs

_MODULES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("gate_up_proj", "down_proj")
_GRANITE_STACKS = "input_linear.weight", "output_linear.weight"


class ExpertShape(NamedTuple):
    num_experts: int
    hidden_size: int
    intermediate_size: int
    activation: ExpertActivation = ExpertActivation()
    bias: bool = False
    interleaved: bool = False  # a stack has its inputs first, and the gate's and up's outputs in turn

    @property
    def num_up(self) -> int:
        return 2 if self.activation.gated else 1


class _Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None

    def rows(self, rows: slice) -> "_Projection":
        return _Projection(self.weight[rows], None if self.bias is None else self.bias[rows])


_Projections = list[_Projection]
"""One expert's: the gate if it has one, up, and down."""


def is_routed_expert(name: str) -> bool:
    """Of a tensor in a checkpoint."""
    return ".experts." in name or name.endswith(tuple(f".block_sparse_moe.{stack}" for stack in _GRANITE_STACKS))


def load_experts(loader: WeightLoader, shape: ExpertShape) -> ExpertMatrices:
    """Every rank reads every expert, so that all get one fingerprint."""
    group, count = loader.group, shape.num_experts
    if (most := count if loader.expert_parallel else shape.intermediate_size) < group.size:
        what = "experts" if loader.expert_parallel else "intermediate features"
        raise StartupError(f"A layer's {most} {what} are too few for {group.size} ranks; lower --tensor-parallel-size.")
    first, stop, _ = group.partition(count) if loader.expert_parallel else (0, count, count)
    own = (
        [_Projection(loader.rounded(weight), bias) for weight, bias in projections]
        for index, projections in enumerate(_read(loader, shape))
        if first <= index < stop
    )
    experts = map(_whole, own) if loader.expert_parallel or group.size == 1 else _split(own, group)
    matrices = loader.kernels.operations(ExpertOperations).pack(experts, stop - first, shape.activation, first)
    deque(own, maxlen=0)  # reads those of the later ranks
    return matrices


def _read(loader: WeightLoader, shape: ExpertShape) -> Iterator[_Projections]:
    for modules in _MODULES if shape.activation.gated else [("up_proj", "down_proj")]:
        if loader.has(f"experts.0.{modules[0]}.weight"):
            return (_read_modules(loader.under(f"experts.{n}"), shape, modules) for n in range(shape.num_experts))
    return _read_stacks(loader, shape)


def _read_modules(loader: WeightLoader, shape: ExpertShape, modules: tuple[str, ...]) -> _Projections:
    def read(module: str, rows: int, columns: int) -> _Projection:
        bias = loader.take(f"{module}.bias", rows) if shape.bias else None
        return _Projection(loader.take_unrounded(f"{module}.weight", rows, columns), bias)

    (*ups, down), hidden, inner = modules, shape.hidden_size, shape.intermediate_size
    parts = [read(module, inner * shape.num_up // len(ups), hidden) for module in ups]
    return [*(parts if len(parts) == shape.num_up else _unfuse(parts[0], shape)), read(down, hidden, inner)]


def _read_stacks(loader: WeightLoader, shape: ExpertShape) -> Iterator[_Projections]:
    count, hidden, inner = shape[:3]
    up, down = "experts.gate_up_proj" if shape.activation.gated else "experts.up_proj", "experts.down_proj"
    if loader.has(_GRANITE_STACKS[0]):
        up, down = _GRANITE_STACKS
    transposed, height = shape.interleaved, shape.num_up * inner
    if isinstance(loader.weights, Checkpoint):  # one of the two may be square, but never both if there is a gate
        found = [loader.weights.shape_of(loader.prefix + name)[1:] for name in (up, down)]
        transposed |= found == [(hidden, height), (inner, hidden)] != [(height, hidden), (hidden, inner)]

    def read(name: str, rows: int, columns: int) -> Iterator[_Projection]:
        biases = loader.take(f"{name}_bias", count, rows) if shape.bias else repeat(None)
        return map(_Projection, loader.take_stack(name, count, rows, columns, transposed), biases)

    for fused, last in zip(read(up, height, hidden), read(down, hidden, inner), strict=True):
        yield [*_unfuse(fused, shape), last]


def _unfuse(fused: _Projection, shape: ExpertShape) -> _Projections:
    size, indices = shape.intermediate_size, range(shape.num_up)
    return [fused.rows(slice(n, None, 2) if shape.interleaved else slice(n * size, (n + 1) * size)) for n in indices]


def _whole(projections: _Projections) -> Expert:
    *ups, down = projections
    biases = [bias for _, bias in ups if bias is not None]
    return Expert([weight for weight, _ in ups], down.weight, torch.cat(biases) if biases else None, down.bias)


def _split(experts: Iterable[_Projections], group: ParallelGroup) -> Iterator[Expert]:
    """This rank's intermediate features of each. Only the first rank adds the last bias."""
    part = None
    for *ups, (down, bias) in experts:
        start, stop, _ = part = part or _own_features(down, group)
        last = _Projection(take_inputs(down, start, stop), bias if group.rank == 0 else None)
        yield _whole([*(up.rows(slice(start, stop)) for up in ups), last])


def _own_features(down: Weight, group: ParallelGroup) -> Partition:
    """In whole groups of quantized values if there are enough, since a part that starts within one is padded."""
    width = down.shape[1]
    sizes = [] if isinstance(down, Tensor) else [size for _, size in down.scales]
    unit = max((size for size in sizes if width % size == 0 and width // size >= group.size), default=1)
    return group.partition(width // unit, unit)
