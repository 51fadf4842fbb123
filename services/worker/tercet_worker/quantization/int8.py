"""`--quantization int8`: each row of a matrix becomes whole numbers from -127 to 127, and one scale."""

import torch
from torch import Tensor

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight

_CPU_VALUES, _GPU_VALUES = 1 << 16, 1 << 25
"""So many are rounded at a time: on a CPU they stay in its cache, and a GPU holds no float32 copy of a whole matrix."""


def quantize(weight: Tensor, device: torch.device) -> QuantizedWeight:
    codes = torch.empty(weight.shape, dtype=torch.uint8, device=device)
    scales = torch.empty(len(weight), 1, dtype=torch.float32, device=device)
    height = max(1, (_CPU_VALUES if device.type == "cpu" else _GPU_VALUES) // weight.shape[1])
    for rows, out, scale in zip(weight.split(height), codes.split(height), scales.split(height), strict=True):
        wide = rows.to(device).to(torch.float32, copy=True)
        # A product, because torch divides by a constant in one way on a CPU and in another on a GPU.
        torch.mul(wide.abs().amax(1, keepdim=True), 1 / 127, out=scale).clamp_(min=torch.finfo(torch.float32).tiny)
        out.copy_(wide.div_(scale).round_().add_(128))
    return QuantizedWeight(codes, 8, (Groups(scales, weight.shape[1]),), zero_point=128)
