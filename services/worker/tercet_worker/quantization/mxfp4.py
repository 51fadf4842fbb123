"""MXFP4 weights, as gpt-oss stores its experts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tercet_worker.quantization.base import mismatched_scales, unsupported

_GROUP_SIZE = 32  # values that share a scale
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits; the fourth is the sign


class Mxfp4:
    values_per_byte = 2

    def match(self, name: str, shape: Sequence[int], dtypes: Mapping[str, str]) -> tuple[str, str] | None:
        if (weight := name.removesuffix("_blocks")) == name or dtypes[name] != "U8":
            return None
        if (dtype := dtypes.get(f"{weight}_scales", "U8")) != "U8":
            raise unsupported(f"MXFP4 with {dtype} scales")
        return weight, f"{weight}_scales"

    def dequantize(self, name: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """From uint8 `[experts, out, groups, 16]` and `[experts, out, groups]` to `[experts, in, out]`.

        A byte's low half is the earlier value, and a scale is a power of two with a bias of 127.
        """
        if scales.dim() != 3 or codes.shape != (*scales.shape, _GROUP_SIZE // 2):
            raise mismatched_scales(name, codes, scales)
        numbers = torch.tensor([*_E2M1, *(-number for number in _E2M1)])
        pairs = torch.cartesian_prod(numbers, numbers).flip(1)  # by byte
        experts, rows, groups = scales.shape
        out = torch.empty(experts, groups * _GROUP_SIZE, rows, dtype=dtype)
        for target, packed, exponents in zip(out, codes, scales, strict=True):
            wide = torch.embedding(pairs, packed.int()).view(rows, groups, _GROUP_SIZE)
            wide *= (exponents.float() - 127).exp2()[..., None]
            target.copy_(wide.flatten(1).T)
        return out
