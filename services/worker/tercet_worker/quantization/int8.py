"""`--quantization int8`: whole numbers from -127 to 127, and a bfloat16 scale for each group."""

import torch
from torch import Tensor

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight
from tercet_worker.quantization.rounding import round_groups

_GROUP_SIZES = 128, 64, 32  # the first that divides a row. The first two fill AMX's tiles, which are 64 deep
_STEP = (1 + 2**-8) / 127  # so much larger that rounding a scale to bfloat16 never makes it too small


def quantize(weight: Tensor, device: torch.device) -> QuantizedWeight:
    size = next((size for size in _GROUP_SIZES if weight.shape[1] % size == 0), weight.shape[1])
    codes, scales = round_groups(weight, device, size, _round)
    return QuantizedWeight(codes, 8, (Groups(scales, size),), zero_point=128)


def _round(groups: Tensor) -> tuple[Tensor, Tensor]:
    # A product, because torch divides by a constant in one way on a CPU and in another on a GPU.
    scales = groups.abs().amax(2, keepdim=True).mul_(_STEP).clamp_(min=torch.finfo(torch.float32).tiny).bfloat16()
    return groups.div_(scales.float()).round_().add_(128), scales
