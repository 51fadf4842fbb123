"""`--quantization int4`: sixteen even levels, and a float16 scale and offset for each 64 weights.

Levels from a group's lowest value to its highest would waste precision on those two. So a few narrower ranges are
tried as well, each is refitted by weighted least squares, and the one with the least error is kept.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight
from tercet_worker.quantization.rounding import round_groups

_GROUP_SIZE = 64  # the depth of an AMX tile
_CLIPS = (0.0, 0.0), (0.0, 0.6), (0.6, 0.0), (0.6, 0.6)  # how many steps below and above the levels a group reaches
_SAMPLED_ROWS = 256
_HIGHEST_VALUE, _TOTAL_IMPORTANCE = 1023, 960
"""The search sees whole numbers so small that its sums are exact in float32. So every device finds the same weights."""


def quantize(weight: Tensor, device: torch.device) -> QuantizedWeight:
    codes, scales, offsets = round_groups(weight, device, _GROUP_SIZE, partial(_round, _importance(weight).to(device)))
    return QuantizedWeight(codes, 4, (Groups(scales, _GROUP_SIZE),), offsets=(Groups(offsets, _GROUP_SIZE),))


def _importance(weight: Tensor) -> Tensor:
    """`[groups, size]`: what an error in each column costs, which is about the mean square of its input.

    There are no inputs to measure, but training leaves small weights where inputs are large.
    """
    squares = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].to("cpu", torch.float64, copy=True).square_().mean(0)
    costs = 1 / (squares + squares.mean() / 256 + 1e-100)  # a column that is never used must not outweigh the rest
    groups = functional.pad(costs, (0, -len(costs) % _GROUP_SIZE)).view(-1, _GROUP_SIZE)
    return (groups * (_TOTAL_IMPORTANCE / groups.sum(1, keepdim=True))).floor().float() + 1


def _round(importance: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lowest = groups.amin(2, keepdim=True)
    unit = groups.amax(2, keepdim=True).sub_(lowest).mul_(1 / _HIGHEST_VALUE).clamp_(min=1e-30)
    step, first = _best_levels((groups - lowest).div_(unit).round_(), importance)
    scales = (step * unit).clamp_(min=2**-24).half()
    offsets = (first * unit).add_(lowest).neg_().half()
    return groups.add_(offsets.float()).div_(scales.float()).round_().clamp_(0, 15), scales, offsets


def _best_levels(values: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The step between each group's levels, and the first of them."""
    totals, squares, products = values.new_empty(3, len(_CLIPS), *values.shape[:2])
    codes, weighted, mass = torch.empty_like(values), torch.empty_like(values), importance.sum(1)
    for index, (below, above) in enumerate(_CLIPS):
        torch.mul(values, (15 + below + above) / _HIGHEST_VALUE, out=codes)
        (codes.sub_(below) if below else codes).round_().clamp_(0, 15)
        torch.sum(torch.mul(codes, importance, out=weighted), 2, out=totals[index])
        torch.sum(codes.mul_(weighted), 2, out=squares[index])
        torch.sum(weighted.mul_(values), 2, out=products[index])
    mean, mean_code = values.mul_(importance).sum(2) / mass, totals / mass
    covariance = products - totals * mean
    step = covariance / (squares - totals * mean_code).clamp_(min=1)
    best = (covariance * step).max(0, keepdim=True).indices  # what is explained is greatest where the error is least
    return step.gather(0, best)[0, :, :, None], (mean - step * mean_code).gather(0, best)[0, :, :, None]
