"""`--quantization int4`: sixteen even levels, and a float16 scale and offset for each 64 weights.

Levels from a group's lowest value to its highest would waste precision on those two. So a few narrower ranges are
tried as well, each is refitted by least squares, and the one with the least error is kept.
"""

import torch
from torch import Tensor

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight
from tercet_worker.quantization.rounding import round_groups

_GROUP_SIZE = 64  # the depth of an AMX tile
_CLIPS = (0.0, 0.0), (0.0, 0.6), (0.6, 0.0), (0.6, 0.6)  # how many steps below and above the levels a group reaches
_FINE = 4095
"""The search sees whole numbers up to this. Its sums are then exact in float32, so their order cannot matter."""


def quantize(weight: Tensor, device: torch.device) -> QuantizedWeight:
    codes, scales, offsets = round_groups(weight, device, _GROUP_SIZE, _round)
    return QuantizedWeight(codes, 4, (Groups(scales, _GROUP_SIZE),), offsets=(Groups(offsets, _GROUP_SIZE),))


def _round(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lowest = groups.amin(2, keepdim=True)
    unit = groups.amax(2, keepdim=True).sub_(lowest).mul_(1 / _FINE).clamp_(min=torch.finfo(torch.float32).tiny)
    step, first = _best_levels((groups - lowest).div_(unit).round_())
    scales = (step * unit).clamp_(min=2**-24).half()
    offsets = (first * unit).add_(lowest).neg_().half()
    return groups.add_(offsets.float()).div_(scales.float()).round_().clamp_(0, 15), scales, offsets


def _best_levels(values: Tensor) -> tuple[Tensor, Tensor]:
    """The step between each group's levels, and the first of them."""
    sums = values.new_empty(3, len(_CLIPS), *values.shape[:2])
    codes, products = torch.empty_like(values), torch.empty_like(values)
    for index, (below, above) in enumerate(_CLIPS):
        torch.mul(values, (15 + below + above) / _FINE, out=codes)
        (codes.sub_(below) if below else codes).round_().clamp_(0, 15)
        torch.sum(codes, 2, out=sums[0, index])
        torch.sum(torch.mul(codes, codes, out=products), 2, out=sums[1, index])
        torch.sum(codes.mul_(values), 2, out=sums[2, index])
    (total, squares, mixed), mean = sums, values.sum(2).mul_(1 / _GROUP_SIZE)
    covariance, mean_code = mixed - total * mean, total * (1 / _GROUP_SIZE)
    step = covariance / (squares - total * mean_code).clamp_(min=2**-7)
    best = (covariance * step).max(0, keepdim=True).indices  # what is explained is greatest where the error is least
    return step.gather(0, best)[0, :, :, None], (mean - step * mean_code).gather(0, best)[0, :, :, None]
