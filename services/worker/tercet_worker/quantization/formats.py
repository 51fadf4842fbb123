"""The quantized formats that load, and how each is widened. No kernel computes in them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError

MXFP4_GROUP = 32
"""Values that share a scale."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits; the fourth is the sign


@dataclass(frozen=True)
class Quantization:
    kind: Literal["fp8", "mxfp4"]
    block: tuple[int, int] | None = None
    """The rows and columns that share an FP8 scale, where scales are by block."""


def unsupported(what: str) -> StartupError:
    return StartupError(f"Weights in {what} are not supported; give the model's 16-bit, FP8 or MXFP4 checkpoint.")


def quantization_of(config: Mapping[str, Any]) -> Quantization | None:
    if not (settings := config.get("quantization_config") or config.get("compression_config")):
        return None
    if not isinstance(settings, Mapping):
        raise StartupError("The model's quantization_config must be a JSON object; mend config.json.")
    match settings.get("quant_method"):
        case "mxfp4":
            return Quantization("mxfp4")
        case "fp8" | "fbgemm_fp8":
            return _fp8(settings.get("weight_block_size"))
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case method:
            raise unsupported(f"the {method} format" if method else "an unnamed quantized format")


def _fp8(block: object) -> Quantization:
    match block:
        case None:
            return Quantization("fp8")
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Quantization("fp8", (rows, columns))
    raise unsupported(f"FP8 blocks of {block}")


def _compressed_tensors(settings: Mapping[str, Any]) -> Quantization:
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("rotated or sparse compressed-tensors")
    block = None
    for group in (settings.get("config_groups") or {}).values():
        if not (scheme := group.get("weights")):  # only activations are quantized
            continue
        number, strategy = f"{scheme.get('type')}{scheme.get('num_bits')}", scheme.get("strategy")
        if number != "float8" or strategy not in ("tensor", "channel", "block") or not scheme.get("symmetric", True):
            raise unsupported(f"compressed-tensors {number} by {strategy}")
        block = scheme.get("block_structure") or block
    return _fp8(block)


def widen_fp8(name: str, values: Tensor, scales: Tensor, block: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
    """`values` is a matrix, or a stack of them. It has one scale, one for each row, or one for each block."""
    *stack, rows, columns = values.shape
    if block and scales.shape == (*stack, -(-rows // block[0]), -(-columns // block[1])):
        height, width = block
    elif scales.numel() == 1:
        scales, height, width = scales.reshape(()).expand(*stack, 1, 1), rows, columns
    elif scales.shape in ((*stack, rows), (*stack, rows, 1)):
        scales, height, width = scales.reshape(*stack, rows, 1), 1, columns
    else:
        raise _misfit(name, values, scales)
    out = torch.empty(values.shape, dtype=dtype)
    # A matrix at a time, so that a stack of experts is never whole in float32.
    for target, matrix, grid in zip(*(x.reshape(-1, *x.shape[-2:]) for x in (out, values, scales)), strict=True):
        by_row = grid.float().repeat_interleave(height, dim=0)[:rows]
        wide = matrix.float()
        for part, scale in zip(wide.split(width, dim=1), by_row.split(1, dim=1), strict=True):
            part *= scale
        target.copy_(wide)
    return out


def widen_mxfp4(name: str, blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """From uint8 `[experts, out, groups, 16]` and `[experts, out, groups]` to `[experts, in, out]`, as gpt-oss has it.

    A byte's low half is the earlier value, and a scale is a power of two with a bias of 127.
    """
    if scales.dim() != 3 or blocks.shape != (*scales.shape, MXFP4_GROUP // 2):
        raise _misfit(name, blocks, scales)
    numbers = torch.tensor([*_E2M1, *(-number for number in _E2M1)])
    pairs = torch.cartesian_prod(numbers, numbers).flip(1)  # by byte
    experts, rows, groups = scales.shape
    out = torch.empty(experts, groups * MXFP4_GROUP, rows, dtype=dtype)
    for target, packed, exponents in zip(out, blocks, scales, strict=True):
        wide = torch.embedding(pairs, packed.int()).view(rows, groups, MXFP4_GROUP)
        wide *= (exponents.float() - 127).exp2()[..., None]
        target.copy_(wide.flatten(1).T)
    return out


def _misfit(name: str, values: Tensor, scales: Tensor) -> StartupError:
    return StartupError(
        f"{name} is {list(values.shape)}, which its scales of {list(scales.shape)} do not fit; "
        "check quantization_config in config.json."
    )
