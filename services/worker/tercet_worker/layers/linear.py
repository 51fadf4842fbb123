"""A decoder's linear layer, to which adapters may add."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tercet_worker.config import LoraWeights
from tercet_worker.kernels.base import Batch, GateActivation, LoraSlots, Matrix
from tercet_worker.layers.parameters import Parameters, Share


class Projection(nn.Module):
    """One or more of the checkpoint's modules, stacked as `Parameters.rows` stacks them.

    An adapter is cut among the ranks as the weights are, so its addition needs no collective of its own.
    """

    def __init__(
        self,
        source: Parameters,
        matrix: Matrix,
        modules: dict[str, list[Share]],
        columns: Share,
        gate: GateActivation | None,
    ) -> None:
        super().__init__()
        self._kernels, self._matrix, self._columns, self._gate = source.kernels, matrix, columns, gate
        layer = source.prefix[source.prefix.rindex("layers.") :]
        self._parts = {layer + name: shares for name, shares in modules.items()}
        self._low_rank: LoraSlots | None = None
        self._rank = 0

    @classmethod
    def rows(
        cls,
        source: Parameters,
        modules: dict[str, list[Share]],
        width: int,
        has_bias: bool,
        gate: GateActivation | None = None,
    ) -> "Projection":
        matrix = source.matrix(*source.rows(modules, width, has_bias), gated=gate is not None)
        return cls(source, matrix, modules, Share(0, width, width), gate)

    @classmethod
    def columns(cls, source: Parameters, module: str, height: int, share: Share, has_bias: bool) -> "Projection":
        matrix = source.columns(module, height, share, has_bias)
        return cls(source, matrix, {module: [Share(0, height, height)]}, share, None)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self._low_rank:
            return self._kernels.lora_linear(x, self._matrix, self._low_rank, batch)
        if self._gate:
            return self._kernels.gated_linear(x, self._matrix, self._gate)
        return self._kernels.linear(x, self._matrix)

    def make_slots(self, count: int, rank: int) -> Iterator[tuple[str, tuple[int, int]]]:
        """Yields each module's name and whole shape."""
        self._rank = -(-rank * len(self._parts) // 16) * 16
        self._low_rank = self._kernels.new_lora(self._matrix, self._rank, count, self._gate)
        for name, shares in self._parts.items():
            yield name, (sum(share.total for share in shares), self._columns.total)

    def load(self, slot: int, adapter: LoraWeights) -> None:
        """Each module takes ranks of its own, so `up` is zero off a diagonal of blocks."""
        assert self._low_rank is not None
        heights = [sum(share.stop - share.start for share in shares) for shares in self._parts.values()]
        start, stop, _ = self._columns
        down, up, first = torch.zeros(self._rank, stop - start), torch.zeros(sum(heights), self._rank), 0
        for (name, shares), block in zip(self._parts.items(), up.split(heights), strict=True):
            if name in adapter.modules:
                its_down, its_up = map(torch.tensor, adapter.modules[name])
                ranks = slice(first, first := first + len(its_down))
                wholes = its_up.split([share.total for share in shares])
                down[ranks] = its_down[:, start:stop]
                block[:, ranks] = torch.cat([whole[a:b] for whole, (a, b, _) in zip(wholes, shares, strict=True)])
        self._kernels.load_lora(self._low_rank, slot, down, up)
