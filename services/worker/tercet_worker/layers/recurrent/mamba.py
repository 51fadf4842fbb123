"""The Mamba-2 mixer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Batch, StateCache
from tercet_worker.kernels.operations.recurrent import GatedNorm, RecurrentOperations
from tercet_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from tercet_worker.layers.recurrent.parameters import (
    NO_LIMITS,
    RecurrentHeads,
    load_convolution,
    load_own,
    load_recurrence,
    state_spec,
)
from tercet_worker.layers.weights import WeightLoader


class Mamba2(nn.Module):
    """One product gives the gates, x, B, C and the steps. The ranks split the heads."""

    def __init__(
        self,
        loader: WeightLoader,
        hidden_size: int,
        heads: RecurrentHeads,
        convolution_width: int,
        eps: float,
        *,
        step_limits: tuple[float, float] = NO_LIMITS,
        bias: bool = False,
        convolution_bias: bool = True,
    ) -> None:
        super().__init__()
        self.operations, self.group = loader.kernels.operations(RecurrentOperations), loader.group
        keys, values, own = heads.partitions(loader.group)
        xbc = [values, keys, keys]
        self.in_proj = ColumnParallelLinear(loader, {"in_proj": [values, *xbc, own]}, hidden_size, bias)
        self.convolution = load_convolution(loader.under("conv1d"), xbc, convolution_width, convolution_bias)
        self.recurrence, self.skip = load_recurrence(loader, heads, step_limits), load_own(loader, "D", [own])
        self._splits_groups = loader.group.size > heads.num_key_heads
        normalized = values._replace(start=0, stop=values.total) if self._splits_groups else values
        weight = load_own(loader, "norm.weight", [normalized])
        self.norm = GatedNorm(weight, values.total // heads.num_key_heads, float(eps), gate_first=True)
        self.out_proj = RowParallelLinear(loader, "out_proj", values, hidden_size, bias)
        self.cache_spec = state_spec(loader.group, self.convolution, xbc, self.recurrence)

    def forward(self, x: Tensor, cache: StateCache, batch: Batch) -> Tensor:
        projected, width = self.in_proj.forward(x, batch), self.recurrence.value_width
        xbc = self.operations.convolve(projected, width, self.convolution, cache, batch)
        x = self.operations.mamba_scan(xbc, projected, self.recurrence, self.skip, cache, batch)
        if self._splits_groups:  # the norm is over a whole group. A model that has several ranks is never recorded
            x, gates = self.group.all_gather(x), self.group.all_gather(projected[:, :width])
            x = self.operations.gated_norm(x, gates, 0, self.norm).narrow(1, self.group.rank * width, width)
        else:
            x = self.operations.gated_norm(x, projected, 0, self.norm)
        return self.out_proj.forward(x, batch)


def read_step_limits(config: Mapping[str, Any]) -> tuple[float, float]:
    """transformers writes infinity as `{"__float__": "Infinity"}`."""
    stated = config.get("time_step_limit") or NO_LIMITS
    try:
        least, most = (float(limit["__float__"] if isinstance(limit, dict) else limit) for limit in stated)
        if least <= most:
            return least, most
    except (KeyError, TypeError, ValueError):
        pass
    raise StartupError(f"time_step_limit is {stated!r} in the model's configuration; make it the least and the most.")
