"""AWQ in AutoAWQ's GEMM layout. Its tensors are transposed, and packed along the outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight, rows_at_once
from tercet_worker.quantization.base import FLOATS, FileTensors, Packed, group_block, unsupported, whole_number
from tercet_worker.quantization.packing import zero_point

_ORDER = 0, 2, 4, 6, 1, 3, 5, 7  # the output that each four bits of a word belong to, lowest first


class Awq:
    name = "awq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for key in ("version", "format"):
            if (layout := str(settings.get(key) or "gemm").lower()) != "gemm":
                raise unsupported(f"AWQ's {layout} layout")
        self._settings = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size"), **settings}
        _group_size(self._settings)

    def find(self, name: str, files: FileTensors) -> Packed | None:
        module = name.removesuffix(".qweight")
        return None if module == name else find_awq(module, self._settings, files)


def _group_size(settings: Mapping[str, Any]) -> int:
    whole_number(settings.get("bits"), "AWQ whose bits are", [4])
    return group_block(settings.get("group_size"), "AWQ")[1]


def find_awq(module: str, settings: Mapping[str, Any], files: FileTensors) -> Packed:
    codes = files.claim(f"{module}.qweight", "I32")
    columns, words = codes.matrix_shape()
    size = min(_group_size(settings) or columns, columns)
    num_groups, reason = -(-columns // size), f"4 bits in groups of {size}"
    zeros = files.claim(f"{module}.qzeros", "I32").with_shape((num_groups, words), reason)
    scales = files.claim(f"{module}.scales", *FLOATS).with_shape((num_groups, 8 * words), reason)

    def read() -> QuantizedWeight:
        points = zero_point(Groups(_unpack(zeros.read()), size))
        return QuantizedWeight(
            _unpack(codes.read()), 4, (Groups(scales.read().T.contiguous(), size),), zero_point=points
        )

    return Packed(f"{module}.weight", (8 * words, columns), read)


def _unpack(words: Tensor) -> Tensor:
    """From `[columns, rows / 8]` to uint8 `[rows, columns]`."""
    by_row = words.T.contiguous()
    codes, height = torch.empty(len(by_row), 8, len(words), dtype=torch.uint8), rows_at_once(len(words), words.device)
    for part, out in zip(by_row.split(height), codes.split(height), strict=True):
        for place, row in enumerate(_ORDER):
            out[:, row] = (part >> 4 * place).bitwise_and_(15)
    return codes.flatten(0, 1)
