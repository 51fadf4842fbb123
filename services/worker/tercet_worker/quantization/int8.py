"""`--quantization int8`: each row of a matrix becomes whole numbers from -127 to 127, and one scale."""

import torch
from torch import Tensor

_CPU_VALUES, _GPU_VALUES = 1 << 16, 1 << 25
"""So many are rounded at a time: on a CPU they stay in its cache, and a GPU holds no float32 copy of a whole matrix."""


def quantize(weight: Tensor, device: torch.device, columns: slice = slice(None)) -> tuple[Tensor, Tensor]:
    """The int8 values of these columns, and a float32 scale for each row.

    A scale comes from its whole row, so that the weights are the same however many ranks share them.
    """
    values = torch.empty(weight[:, columns].shape, dtype=torch.int8, device=device)
    scales = torch.empty(len(weight), dtype=torch.float32, device=device)
    height = max(1, (_CPU_VALUES if device.type == "cpu" else _GPU_VALUES) // weight.shape[1])
    for rows, out, scale in zip(weight.split(height), values.split(height), scales.split(height), strict=True):
        wide = rows.to(device).to(torch.float32, copy=True)
        # A product, because torch divides by a constant in one way on a CPU and in another on a GPU.
        torch.mul(wide.abs().amax(1), 1 / 127, out=scale).clamp_(min=torch.finfo(torch.float32).tiny)
        out.copy_(wide[:, columns].div_(scale[:, None]).round_())
    return values, scales
