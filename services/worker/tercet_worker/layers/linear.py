"""Linear layers, split among the ranks as in Megatron. A rank keeps only its own part of each tensor that it reads."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tercet_worker.config import LoraWeights
from tercet_worker.distributed.group import Partition
from tercet_worker.kernels.base import Activation, Batch, Gate, LoraSlots, Matrix
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.quantization.columns import take_inputs


class Selection(NamedTuple):
    """Of a module's `total` rows, those that this rank holds, in the order in which it wants them."""

    total: int
    own: Tensor  # int64


Outputs = Mapping[str, Sequence[Partition] | Selection]
"""The checkpoint's modules that a layer stacks. One with several partitions stores that many projections end to end."""


def _height(parts: Sequence[Partition] | Selection) -> int:
    return parts.total if isinstance(parts, Selection) else sum(part.total for part in parts)


def _own_height(parts: Sequence[Partition] | Selection) -> int:
    return len(parts.own) if isinstance(parts, Selection) else sum(part.stop - part.start for part in parts)


def _own_rows(parts: Sequence[Partition] | Selection) -> Sequence[slice | Tensor]:
    if isinstance(parts, Selection):
        return [parts.own]
    firsts = accumulate((part.total for part in parts), initial=0)
    return [slice(first + part.start, first + part.stop) for first, part in zip(firsts, parts, strict=False)]


class ReplicatedLinear(nn.Module):
    """Modules of one shape, with biases, stacked. Every rank holds all of it."""

    def __init__(self, loader: WeightLoader, modules: Sequence[str], in_features: int, out_features: int) -> None:
        super().__init__()
        weights = [loader.take_weight(f"{module}.weight", out_features, in_features) for module in modules]
        bias = torch.cat([loader.take(f"{module}.bias", out_features) for module in modules])
        self.kernels, self.matrix = loader.kernels, loader.kernels.matrix(weights, bias)

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        return self.kernels.linear(x, self.matrix, activation)


class ParallelLinear(nn.Module):
    """LoRA adapters may add to it. They are split as the weights are, so they need no collective of their own."""

    def __init__(self, loader: WeightLoader, matrix: Matrix, inputs: Partition, outputs: Outputs) -> None:
        super().__init__()
        self.kernels, self.group, self.matrix = loader.kernels, loader.group, matrix
        layer = loader.prefix[loader.prefix.rindex("layers.") :]
        self._inputs, self._outputs = inputs, {layer + module: parts for module, parts in outputs.items()}
        self._lora: LoraSlots | None = None
        self._lora_rank = 0

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self._lora:
            return self.kernels.lora_linear(x, self.matrix, self._lora, batch)
        return self.kernels.linear(x, self.matrix)

    def make_adapter_slots(self, count: int, rank: int) -> dict[str, tuple[int, int]]:
        """Returns each module's shape before it is split."""
        self._lora_rank = -(-rank * len(self._outputs) // 16) * 16
        self._lora = self.kernels.new_lora(self.matrix, self._lora_rank, count)
        return {name: (_height(parts), self._inputs.total) for name, parts in self._outputs.items()}

    def load_adapter(self, slot: int, adapter: LoraWeights) -> None:
        """Each stacked module takes its own range of the LoRA rank, so `up` is block-diagonal."""
        assert self._lora is not None
        heights = [_own_height(parts) for parts in self._outputs.values()]
        start, stop, _ = self._inputs
        down, up, first = torch.zeros(self._lora_rank, stop - start), torch.zeros(sum(heights), self._lora_rank), 0
        for (name, parts), block in zip(self._outputs.items(), up.split(heights), strict=True):
            if name in adapter.modules:
                module_down, module_up = map(torch.tensor, adapter.modules[name])
                ranks = slice(first, first := first + len(module_down))
                down[ranks] = module_down[:, start:stop]
                block[:, ranks] = torch.cat([module_up[rows] for rows in _own_rows(parts)])
        self.kernels.load_lora(self._lora, slot, down, up)


class ColumnParallelLinear(ParallelLinear):
    """Each rank computes some of the outputs. With a `gate`, they are `gate(first half) * second half`."""

    def __init__(
        self, loader: WeightLoader, outputs: Outputs, in_features: int, bias: bool, gate: Gate | None = None
    ) -> None:
        weights: list[Weight] = []
        biases: list[Tensor] = []
        for module, parts in outputs.items():
            height, own = _height(parts), _own_rows(parts)
            weight = loader.take_weight(f"{module}.weight", height, in_features)
            weights += [weight[rows] for rows in own]
            if bias:
                whole = loader.take(f"{module}.bias", height)
                biases += [whole[rows] for rows in own]
        matrix = loader.kernels.matrix(weights, torch.cat(biases) if bias else None, gate)
        super().__init__(loader, matrix, Partition(0, in_features, in_features), outputs)


class RowParallelLinear(ParallelLinear):
    """Each rank reads some of the inputs, and the results are summed. Only the first rank adds the bias."""

    def __init__(self, loader: WeightLoader, module: str, inputs: Partition, out_features: int, bias: bool) -> None:
        weight = loader.take_weight(f"{module}.weight", out_features, inputs.total)
        biases = loader.take(f"{module}.bias", out_features) if bias else None
        own = take_inputs(weight, inputs.start, inputs.stop)
        matrix = loader.kernels.matrix(own, biases if loader.group.rank == 0 else None)
        super().__init__(loader, matrix, inputs, {module: [Partition(0, out_features, out_features)]})

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.group.all_reduce(self.partial(x, batch))

    def partial(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's term of the sum."""
        return super().forward(x, batch)


class UnsplitLinear(ColumnParallelLinear):
    """Every rank computes all the outputs."""

    def __init__(self, loader: WeightLoader, module: str, in_features: int, out_features: int) -> None:
        super().__init__(loader, {module: [Partition(0, out_features, out_features)]}, in_features, bias=False)


class ParallelLMHead(nn.Module):
    """The ranks split the vocabulary. On a single rank, a head that is `tied_to` an embedding shares its memory."""

    def __init__(self, loader: WeightLoader, table: Weight, tied_to: Matrix | None = None) -> None:
        super().__init__()
        self.kernels, self.group, self.vocab_size = loader.kernels, loader.group, table.shape[0]
        height = -(-self.vocab_size // self.group.size)
        first = self.group.rank * height
        own = table[first : first + height]
        if own.shape[0] < height:  # all_gather needs equal parts, so the last row is repeated
            own = table[torch.arange(first, first + height).clamp(max=self.vocab_size - 1)]
        self.matrix = tied_to if tied_to and self.group.size == 1 else self.kernels.matrix(own)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.group.all_gather(self.kernels.linear(hidden, self.matrix))
        return logits[:, : self.vocab_size].float().contiguous()
