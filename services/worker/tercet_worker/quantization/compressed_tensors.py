"""compressed-tensors, as llm-compressor writes it: each group of modules has a scheme of its own."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.quantized_weight import QuantizedWeight
from tercet_worker.quantization.base import (
    BY_ROW,
    BY_TENSOR,
    CHECK_CONFIG,
    FLOATS,
    Block,
    FileTensor,
    FileTensors,
    Grid,
    Packed,
    block_structure,
    group_block,
    unsupported,
)
from tercet_worker.quantization.columns import with_group_index
from tercet_worker.quantization.fp4 import MXFP4_GROUP, NVFP4_GROUP, find_mxfp4, find_nvfp4
from tercet_worker.quantization.fp8 import FP8_CODES, find_fp8
from tercet_worker.quantization.packing import num_words, unpack, zero_point

_LAYOUTS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    *("mixed-precision", None),
)
_EMBEDDING = re.compile(r"(embed_tokens|embeddings?|embed_in|wte|wpe)$")


class _Scheme(NamedTuple):
    kind: Literal["int", "fp8", "mxfp4", "nvfp4"]
    bits: int
    block: Block
    symmetric: bool
    act_order: bool  # so that each column's group is stored
    weight_only: bool = False


def _read_scheme(weights: Mapping[str, Any]) -> _Scheme:
    number, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "group")
    symmetric, act_order = bool(weights.get("symmetric", True)), weights.get("actorder") in ("group", "dynamic", True)
    refusal = unsupported(f"compressed-tensors {'' if symmetric else 'asymmetric '}{number}{bits} by {strategy}")
    match strategy:
        case "tensor" | "channel":
            block = BY_TENSOR if strategy == "tensor" else BY_ROW
        case "group" | "tensor_group":
            block = group_block(size, "compressed-tensors")
        case "block":
            block = block_structure(weights.get("block_structure"), "compressed-tensors")
        case _:
            raise refusal
    match number, bits, strategy, symmetric:
        case "int", int(), "tensor" | "channel" | "group" | "block", _ if 2 <= bits <= 8:
            return _Scheme("int", bits, block, symmetric, act_order and strategy == "group")
        case "float", 8, "tensor" | "channel" | "group" | "block", True:
            return _Scheme("fp8", 8, block, True, False)
        case "float", 4, "group", True if size == MXFP4_GROUP:
            return _Scheme("mxfp4", 4, block, True, False)
        case "float", 4, "tensor_group", True if size == NVFP4_GROUP:
            return _Scheme("nvfp4", 4, block, True, False)
    raise refusal


def _unwrapped(module: str) -> list[str]:
    """A multimodal model's modules have one path in transformers, and may have another in its files."""
    return [part for part in module.split(".") if part not in ("model", "language_model")]


class CompressedTensors:
    name = "compressed-tensors"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        if settings.get("transform_config") or sparsity != "dense":
            raise unsupported("rotated or sparse compressed-tensors")
        self._schemes: dict[str, _Scheme] = {}  # by target
        for label, group in (settings.get("config_groups") or {}).items():
            if not isinstance(group, Mapping):
                raise unsupported(f"compressed-tensors with only the name {label} for its scheme")
            if group.get("weights"):  # or else only activations are quantized
                scheme = _read_scheme(group["weights"])._replace(weight_only=not group.get("input_activations"))
                if (layout := group.get("format") or settings.get("format")) not in _LAYOUTS:
                    raise unsupported(f"compressed-tensors' {layout} format")
                self._schemes |= dict.fromkeys(group.get("targets") or ["Linear"], scheme)
        patterns = sorted(target for target in self._schemes if target.startswith("re:"))
        self._by_pattern = [(re.compile(target[3:]), self._schemes[target]) for target in patterns]
        self._by_path = {tuple(_unwrapped(target)): scheme for target, scheme in self._schemes.items()}

    def _scheme(self, module: str) -> _Scheme:
        """A target may be a module's name, a pattern or a class, in that order of precedence."""
        scheme = (
            self._by_path.get(tuple(_unwrapped(module)))
            or next((scheme for pattern, scheme in self._by_pattern if pattern.match(module)), None)
            or self._schemes.get("Embedding" if _EMBEDDING.search(module) else "Linear")
        )
        if not scheme and len(set(self._schemes.values())) != 1:
            raise StartupError(f"{module} is quantized, but none of the config_groups targets it; {CHECK_CONFIG}.")
        return scheme or next(iter(self._schemes.values()))

    def find(self, name: str, files: FileTensors) -> Packed | None:
        """An ignored module has a plain weight and no scales."""
        module, _, part = name.rpartition(".")
        has_scales = f"{name}_scale" in files
        if part != "weight" and part != "weight_packed":  # a stack of experts has no module of its own
            if files[name].dtype not in FP8_CODES or not has_scales:
                return None
            scheme = self._scheme(name)
            return find_fp8(name, f"{name}_scale", files, scheme.block, weight_only=scheme.weight_only)
        if part == "weight" and files[name].dtype in FLOATS and not has_scales:
            return None
        if (scheme := self._scheme(module)).kind == "int":
            return _find_int(module, files.claim(name, "I8" if part == "weight" else "I32"), scheme, files)
        if zeros := files.claim_any(f"{module}.weight_zero_point", *FP8_CODES, *FLOATS, "I8", "U8"):
            _check_all_zero(zeros, zeros.read().float())
        if scheme.kind == "fp8":
            return find_fp8(name, f"{name}_scale", files, scheme.block, weight_only=scheme.weight_only)
        codes = files.claim(name, "U8")
        if scheme.kind == "mxfp4":
            return find_mxfp4(module, codes, files)
        return find_nvfp4(module, codes, files, "weight_global_scale", torch.reciprocal)


def _check_all_zero(zeros: FileTensor, values: Tensor) -> None:
    """Early releases saved zero points for symmetric weights too."""
    if values.any():
        raise StartupError(f"{zeros.name} is not zero, but its scheme is symmetric; {CHECK_CONFIG}.")


def _find_int(module: str, codes: FileTensor, scheme: _Scheme, files: FileTensors) -> Packed:
    """Values and zero points are signed. They are stored as int8, or else raised by half their range and packed."""
    (rows, columns), bits, middle = codes.matrix_shape(), scheme.bits, 1 << (scheme.bits - 1)
    if codes.dtype == "I32":
        stated = files.claim(f"{module}.weight_shape", "I64", "I32").with_shape((2,), "a matrix's dimensions")
        rows, columns = stated.read().tolist()
        codes.with_shape((rows, num_words(columns, bits)), f"{bits} bits for a weight of {[rows, columns]}")
    scales = files.claim(f"{module}.weight_scale", *FLOATS)
    grid = Grid.fit(scales, (rows, columns), scheme.block)
    zeros = (files.claim_any if scheme.symmetric else files.claim)(f"{module}.weight_zero_point", "I8", "I32")
    if zeros and zeros.dtype == "I32":
        zeros.with_shape((num_words(rows, bits), grid.shape[1]), f"{bits} bits for each of its scales")
    elif zeros:
        Grid.fit(zeros, (rows, columns), scheme.block)
    if group_index := (files.claim if scheme.act_order else files.claim_any)(f"{module}.weight_g_idx", "I32", "I64"):
        group_index.with_shape((columns,), f"{columns} columns")

    def raised(tensor: FileTensor) -> Tensor:
        values = tensor.read().view(torch.uint8) + middle
        if int(values.max()) >> bits:
            raise StartupError(f"{tensor.name} has values that {bits} bits cannot hold; {CHECK_CONFIG}.")
        return values

    def read() -> QuantizedWeight:
        values = unpack(codes.read(), bits, columns) if codes.dtype == "I32" else raised(codes)
        weight = QuantizedWeight(values, bits, (grid.scales(scales),), zero_point=middle)
        if zeros:
            points = unpack(zeros.read().T, bits, rows).T if zeros.dtype == "I32" else raised(zeros)
            if scheme.symmetric:
                _check_all_zero(zeros, points != middle)
            weight = replace(weight, zero_point=zero_point(grid.groups(points)))
        # Where no order was ever found, the index is still all -1.
        if group_index and ((index := group_index.read()) != -1).any():
            return with_group_index(weight, index, group_index.name)
        return weight

    return Packed(f"{module}.weight", (rows, columns), read)
