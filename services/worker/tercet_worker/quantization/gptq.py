"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it. Its tensors are transposed, and packed along the inputs."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight
from tercet_worker.quantization.base import (
    CHECK_CONFIG,
    FLOATS,
    FileTensors,
    Packed,
    group_block,
    unsupported,
    whole_number,
)
from tercet_worker.quantization.columns import with_group_index
from tercet_worker.quantization.packing import num_words, unpack, zero_point


class Gptq:
    name = "gptq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise unsupported(f"GPTQ's {'marlin' if settings.get('is_marlin_format') else layout} format")
        if settings.get("adapter"):
            raise unsupported("GPTQ with an adapter in its quantization_config")
        self._v1, self._settings = layout == "gptq", settings
        # A module that `-:` leaves out has a plain weight.
        self._overrides = [
            (re.compile(pattern.removeprefix("+:")), {**changes})
            for pattern, changes in (settings.get("dynamic") or {}).items()
            if not pattern.startswith("-:")
        ]
        _bits_and_group(settings)

    def find(self, name: str, files: FileTensors) -> Packed | None:
        if (module := name.removesuffix(".qweight")) == name:
            return None
        changes = next((changes for pattern, changes in self._overrides if pattern.match(module)), {})
        return find_gptq(module, {**self._settings, **changes}, files, v1=self._v1)


def _bits_and_group(settings: Mapping[str, Any]) -> tuple[int, int]:
    bits = whole_number(settings.get("bits"), "GPTQ whose bits are", (2, 3, 4, 8))
    return bits, group_block(settings.get("group_size", -1), "GPTQ")[1]


def find_gptq(module: str, settings: Mapping[str, Any], files: FileTensors, *, v1: bool) -> Packed:
    """Version 1 stores each zero point less one."""
    (bits, size), codes = _bits_and_group(settings), files.claim(f"{module}.qweight", "I32")
    words, rows = codes.matrix_shape()
    columns = words * 32 // bits
    size = min(size or columns, columns)
    num_groups, reason = -(-columns // size), f"{bits} bits in groups of {size}"
    zeros = files.claim(f"{module}.qzeros", "I32").with_shape((num_groups, num_words(rows, bits)), reason)
    scales = files.claim(f"{module}.scales", *FLOATS).with_shape((num_groups, rows), reason)
    act_order = settings.get("desc_act") and not settings.get("static_groups") and num_groups > 1
    if group_index := (files.claim if act_order else files.claim_any)(f"{module}.g_idx", "I32", "I64"):
        group_index.with_shape((columns,), reason)

    def read() -> QuantizedWeight:
        stored = zeros.read()
        points = zero_point(Groups((_unpack_v1(stored, bits, rows) if v1 else unpack(stored, bits, rows)).T, size))
        if settings.get("sym") and isinstance(points, int) and points != 1 << (bits - 1):
            raise StartupError(
                f"{zeros.name} gives symmetric weights of {bits} bits a zero point of {points}; "
                f"the checkpoint_format may be {'gptq_v2' if v1 else 'gptq'}, so {CHECK_CONFIG}."
            )
        groups = Groups(scales.read().T.contiguous(), size)
        weight = QuantizedWeight(unpack(codes.read().T, bits, columns), bits, (groups,), zero_point=points)
        return with_group_index(weight, group_index.read(), group_index.name) if group_index else weight

    return Packed(f"{module}.weight", (rows, columns), read)


def _unpack_v1(words: Tensor, bits: int, count: int) -> Tensor:
    """GPTQModel subtracts the ones from whole words, so a zero point of 0 has borrowed from the next."""
    highest = (1 << bits) - 1
    if 32 % bits:
        return (unpack(words, bits, count) + 1) & highest
    return unpack(words + 0xFFFFFFFF // highest, bits, count)
