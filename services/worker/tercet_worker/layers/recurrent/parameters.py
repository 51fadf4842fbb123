"""What the recurrent mixers load in the same way. Each rank keeps its own heads or channels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import ParallelGroup, Partition
from tercet_worker.kernels.operations.recurrent import TAPS, Convolution, Recurrence
from tercet_worker.kv_cache.spec import StateSpec
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.weights import WeightLoader

NO_LIMITS = 0.0, math.inf


class RecurrentHeads(NamedTuple):
    """Of all the ranks together. Mamba-2 calls the key heads groups, and their size that of the state."""

    num_key_heads: int
    num_heads: int
    key_size: int
    value_size: int

    def partitions(self, group: ParallelGroup) -> tuple[Partition, Partition, Partition]:
        """This rank's features of the keys, its features of the values, and its heads."""
        key_heads, heads, key_size, value_size = self
        if not all(type(count) is int and count > 0 for count in self) or heads % key_heads:
            raise StartupError(
                f"The model's configuration gives its recurrent layers {heads!r} heads of size {value_size!r} and "
                f"{key_heads!r} key heads or groups of size {key_size!r}; make these positive whole numbers, with the "
                "first a multiple of the third."
            )
        Heads(heads, key_heads, key_size).check_divisible(group.size)
        return group.partition(key_heads, key_size), group.partition(heads, value_size), group.partition(heads)


def load_own(loader: WeightLoader, name: str, parts: Sequence[Partition], *trailing: int) -> Tensor:
    """This rank's rows, in float32, of a tensor that holds those parts end to end."""
    heights = [part.total for part in parts]
    pieces = loader.copy(name, sum(heights), *trailing).split(heights)
    return torch.cat([piece[part.start : part.stop] for piece, part in zip(pieces, parts, strict=True)])


def load_convolution(loader: WeightLoader, channels: Sequence[Partition], width: int, bias: bool) -> Convolution:
    if type(width) is not int or not 0 < width <= TAPS:
        raise StartupError(
            f"The model's convolutions are {width!r} tokens wide, and Tercet runs widths from 1 to {TAPS}; "
            "choose another model."
        )
    weight = functional.pad(load_own(loader, "weight", channels, 1, width)[:, 0], (TAPS - width, 0))
    biases = load_own(loader, "bias", channels) if bias else weight.new_zeros(len(weight))
    return Convolution(weight.T.contiguous(), biases)


def load_recurrence(
    loader: WeightLoader, heads: RecurrentHeads, step_limits: tuple[float, float] = NO_LIMITS
) -> Recurrence:
    keys, _, own = heads.partitions(loader.group)
    # In float64, so that the rates do not depend on a processor's last bit of exp.
    rates, step_bias = -load_own(loader, "A_log", [own]).double().exp().float(), load_own(loader, "dt_bias", [own])
    num_key_heads = (keys.stop - keys.start) // heads.key_size
    return Recurrence(num_key_heads, len(rates), heads.key_size, heads.value_size, rates, step_bias, step_limits)


def state_spec(
    group: ParallelGroup, convolution: Convolution, channels: Sequence[Partition], recurrence: Recurrence
) -> StateSpec:
    shape, heads = recurrence.state_shape, group.partition(recurrence.num_heads * group.size)
    is_padded = shape[1:] != (recurrence.key_size, recurrence.value_size)
    return StateSpec((convolution.state_shape, shape), (group.shards(*channels), group.shards(heads)), is_padded)
