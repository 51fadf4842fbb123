"""What a reader of checkpoints needs of a quantized format. Each is widened while loading: no kernel computes in it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError


class QuantizedFormat(Protocol):
    """`dtypes` has every stored tensor's, named as in a safetensors header."""

    values_per_byte: int

    def match(self, name: str, shape: Sequence[int], dtypes: Mapping[str, str]) -> tuple[str, str] | None:
        """If this stored tensor holds a weight's codes: the weight's plain name, and the name of its scales."""

    def dequantize(self, name: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor: ...


def unsupported(what: str) -> StartupError:
    return StartupError(f"Weights in {what} are not supported; give the model's 16-bit, FP8 or MXFP4 checkpoint.")


def mismatched_scales(name: str, codes: Tensor, scales: Tensor) -> StartupError:
    return StartupError(
        f"{name} is {list(codes.shape)}, which its scales of {list(scales.shape)} do not fit; "
        "check quantization_config in config.json."
    )
