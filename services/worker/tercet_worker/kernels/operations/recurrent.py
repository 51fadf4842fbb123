"""What recurrent mixers compute: a causal convolution, a scan over a matrix of state for each head, and a gated norm.

A scan goes token by token in float32, for prefill and decode alike, so its result never depends on where a chunk ends.
Its result is float32 too, since float16 may not hold it before the norm.

A back end overrides `_convolve`, `_scan` and `_gated_norm`, whose arguments are ranges of columns. A
convolution's gates are columns of the same tensor as its inputs.
"""

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.base import NO_STATE, Batch, Operations, StateCache

TAPS = 4
"""The inputs that a convolution sees, its own row's last. A narrower one has zero weights for the oldest."""
L2_EPS = 1e-6
"""Added to the squared length of the delta rule's queries and keys."""


class Convolution(NamedTuple):
    """Of each channel alone. Its state is the first in a layer's cache."""

    weight: Tensor  # float32 [TAPS, channels]
    bias: Tensor  # float32 [channels]

    @property
    def state_shape(self) -> tuple[int, ...]:
        return TAPS - 1, len(self.bias)


class Recurrence(NamedTuple):
    """Each head has a `[key_size, value_size]` state, the last in a layer's cache. Adjacent heads share a key head.

    A token's step is `softplus(its input + step_bias)`, held within `step_limits`. It multiplies the state by
    `exp(rate * step)`, adds the outer product of its key and an update, and reads the state with its query.
    """

    num_key_heads: int
    num_heads: int
    key_size: int
    value_size: int
    rates: Tensor  # float32 [heads], negative
    step_bias: Tensor  # float32 [heads]
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_size

    @property
    def state_shape(self) -> tuple[int, ...]:
        """In whole vectors."""
        return self.num_heads, self.key_size + -self.key_size % 16, self.value_size + -self.value_size % 16


class ScanInputs(NamedTuple):
    """The first three are columns of one tensor, and the steps and betas of another."""

    queries: Tensor  # [rows, key_width], like the keys
    keys: Tensor
    values: Tensor  # [rows, value_width]
    steps: Tensor  # [rows, heads]
    betas: Tensor | None = None  # [rows, heads], of the delta rule
    skip: Tensor | None = None  # float32 [heads], of Mamba-2


class GatedNorm(NamedTuple):
    """RMS normalization of each `group_size` columns, times the SiLU of a gate."""

    weight: Tensor  # float32 [features]
    group_size: int
    eps: float
    gate_first: bool  # the product is what is normalized


class RecurrentOperations(Operations):
    tile_columns: ClassVar[int] = 0
    """A head's state lies in tiles of `[key_size, tile_columns]`, or with 0 in one."""

    def convolve(self, x: Tensor, first: int, convolution: Convolution, cache: StateCache, batch: Batch) -> Tensor:
        """The SiLU of the convolution of the columns from `first` on."""
        inputs = x.narrow(1, first, len(convolution.bias))
        return self._convolve(inputs, None, convolution, cache, batch)

    def gated_convolve(self, x: Tensor, convolution: Convolution, cache: StateCache, batch: Batch) -> Tensor:
        """`c * convolution(b * inputs)`, where `x` holds `b`, `c` and the inputs."""
        before, after, inputs = x.split([len(convolution.bias)] * 3, dim=1)
        return self._convolve(inputs, (before, after), convolution, cache, batch)

    def delta_rule(self, qkv: Tensor, x: Tensor, recurrence: Recurrence, cache: StateCache, batch: Batch) -> Tensor:
        """The update is `sigmoid(beta) * (value - key @ state)`. `x` ends with each head's beta, then with its step.

        Keys are scaled to a length of 1, and queries to one of `key_size ** -0.5`.
        """
        keys, heads = recurrence.key_width, recurrence.num_heads
        q, k, v = qkv.split([keys, keys, recurrence.value_width], dim=1)
        return self._scan(ScanInputs(q, k, v, x[:, -heads:], betas=x[:, -2 * heads : -heads]), recurrence, cache, batch)

    def mamba_scan(
        self, xbc: Tensor, x: Tensor, recurrence: Recurrence, skip: Tensor, cache: StateCache, batch: Batch
    ) -> Tensor:
        """The update is `step * value`, and `skip * value` is added to the result. `x` ends with each head's step.

        `xbc` holds the values, the keys and the queries, which Mamba-2 calls x, B and C.
        """
        v, k, q = xbc.split([recurrence.value_width, recurrence.key_width, recurrence.key_width], dim=1)
        return self._scan(ScanInputs(q, k, v, x[:, -recurrence.num_heads :], skip=skip), recurrence, cache, batch)

    def gated_norm(self, x: Tensor, gates: Tensor, first: int, norm: GatedNorm) -> Tensor:
        """Of a scan's result. The gate is the columns of `gates` from `first` on, and the result has their dtype."""
        return self._gated_norm(x, gates.narrow(1, first, x.shape[1]), norm)

    def _convolve(
        self, x: Tensor, gates: tuple[Tensor, Tensor] | None, convolution: Convolution, cache: StateCache, batch: Batch
    ) -> Tensor:
        inputs, states = x.float() * gates[0] if gates else x.float(), cache.states[0]
        out = torch.zeros_like(inputs)
        for start, rows, slots in _runs(batch, cache):
            history = torch.zeros_like(states[0]) if start == NO_STATE else states[start]
            windows = torch.cat([history, inputs[rows.start : rows.stop]]).unfold(0, TAPS, 1).mT
            out[rows.start : rows.stop] = (windows * convolution.weight).sum(1) + convolution.bias
            for window, slot in zip(windows, slots, strict=True):
                if slot != NO_STATE:
                    states[slot] = window[1:]
        return (out * gates[1] if gates else functional.silu(out)).to(x.dtype)

    def _scan(self, inputs: ScanInputs, recurrence: Recurrence, cache: StateCache, batch: Batch) -> Tensor:
        key_heads, heads, key_size, value_size, rates, step_bias, limits = recurrence
        queries, keys = (
            part.float().unflatten(1, (key_heads, 1, key_size)).repeat_interleave(heads // key_heads, dim=1)
            for part in (inputs.queries, inputs.keys)
        )
        values = inputs.values.float().unflatten(1, (heads, 1, value_size))
        steps = functional.softplus(inputs.steps.float() + step_bias).clamp(*limits)
        decays, strengths = (rates * steps).exp()[..., None, None], steps[..., None, None]
        if inputs.betas is not None:
            queries, keys = _unit(queries) * key_size**-0.5, _unit(keys)
            strengths = inputs.betas.float().sigmoid()[..., None, None]
        out, states = torch.zeros_like(values), cache.states[-1][:, :, :key_size, :value_size]
        for start, rows, slots in _runs(batch, cache):
            state = torch.zeros_like(states[0]) if start == NO_STATE else states[start]
            for row, slot in zip(rows, slots, strict=True):
                state = state * decays[row]
                update = values[row] if inputs.betas is None else values[row] - keys[row] @ state
                state.addcmul_(keys[row].mT, strengths[row] * update)
                out[row] = queries[row] @ state
                if slot != NO_STATE:
                    states[slot] = state
        if inputs.skip is not None:
            out += inputs.skip[:, None, None] * values
        return out.flatten(1)

    def _gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        factor = functional.silu(gate.float())
        groups = (x * factor if norm.gate_first else x).unflatten(1, (-1, norm.group_size))
        out = functional.rms_norm(groups, [norm.group_size], eps=norm.eps).flatten(1) * norm.weight
        return (out if norm.gate_first else out * factor).to(gate.dtype)

    def sample_results(self) -> dict[str, Tensor]:
        """In two steps, so that the second shows what the first has kept."""
        generator, device = torch.Generator().manual_seed(0), self.kernels.device

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device)

        recurrence, width = Recurrence(2, 4, 124, 70, -random(4).abs(), random(4) - 2), 776
        convolution, skip = Convolution(random(TAPS, width) / 2, random(width)), random(4)
        shapes = [convolution.state_shape] * 2 + [recurrence.state_shape] * 2
        plain, gated, delta, mamba = (StateCache((random(2, *shape),)) for shape in shapes)
        results = {}
        for step, tables in enumerate(([NO_STATE, 1, NO_STATE, 20], [0, 1, 1, 20])):
            parts = [0] * 21, [0] * 21, [0, *[NO_STATE] * 19, 1], [0, 1, 21], [0, 2, 4], tables
            batch = Batch(*(torch.tensor(part, device=device) for part in parts))  # type: ignore[arg-type]
            batch = batch._replace(num_decodes=1, max_query_len=20)
            x = random(21, 3 * width).to(self.kernels.activation_dtype)
            results[f"convolve {step}"] = mixed = self.convolve(x, width, convolution, plain, batch)
            results[f"gated_convolve {step}"] = self.gated_convolve(x, convolution, gated, batch)
            results[f"delta_rule {step}"] = self.delta_rule(mixed, x, recurrence, delta, batch)
            results[f"mamba_scan {step}"] = self.mamba_scan(mixed, x, recurrence, skip, mamba, batch)
            norm = GatedNorm(random(recurrence.value_width), 70, 1e-6, gate_first=step > 0)
            results[f"gated_norm {step}"] = self.gated_norm(results[f"mamba_scan {step}"], x, 0, norm)
        return results


def _runs(batch: Batch, cache: StateCache) -> Iterator[tuple[int, range, list[int]]]:
    """For each sequence that runs any rows: the slot that it starts from, those rows, and their slots."""
    batch = batch.of_group(cache.group)
    tables, slots = batch.block_ids.tolist(), batch.slots.tolist()
    for first, table in zip(batch.row_starts.tolist()[:-1], batch.block_starts.tolist(), strict=False):
        start, count = tables[table : table + 2]
        if count:
            yield start, range(first, first + count), slots[first : first + count]


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)
