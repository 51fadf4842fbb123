"""Finds in a GGUF file the tensors that its architecture needs."""

import math
import re
from collections.abc import Sequence

from tercet.model.gguf.architectures.modules import Description, Wanted
from tercet.model.gguf.file import FLOAT_TYPES, GgufFile
from tercet.model.gguf.source import ModelTensor, TensorInfo
from tercet.runtime.errors import quoted

_NOT_WEIGHTS = re.compile(r"(v|mm)\.|rope_(freqs|factors_long|factors_short)\.weight$")  # the first are a vision tower
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""Tensors that the converter may join, end to end."""


def by_hf_name(file: GgufFile, description: Description) -> dict[str, ModelTensor]:
    """A tensor that is missing, left over or of another shape stops start-up."""
    found, used = {}, set()
    groups = [(f"blk.{index}.", f"model.layers.{index}.", layer) for index, layer in enumerate(description.layers)]
    for prefix, hf_prefix, wanted in [("", "", description.others), *groups]:
        parts = _unfused(file, prefix, wanted)
        for name, hf_name, shape, changes in wanted:
            if hf_name is None:
                used.add(prefix + name)
            else:
                stored = parts.get(name) or _find(file, prefix + name, shape)
                found[hf_prefix + hf_name] = ModelTensor(stored, changes)
                used.add(stored.name)
    blocks = file.get(f"{file.get('general.architecture', str)}.block_count", int)
    drafts = tuple(f"blk.{index}." for index in range(len(description.layers), blocks))
    if unused := [
        name for name in file.tensors.keys() - used if not (_NOT_WEIGHTS.match(name) or name.startswith(drafts))
    ]:
        kind = description.config["model_type"]
        raise file.error(f"has the tensor {quoted(min(unused))}, which a native {kind} has no use for")
    return found


def _find(file: GgufFile, name: str, shape: tuple[int, ...]) -> TensorInfo:
    """With this shape. The converter adds and drops dimensions of one, and may fold a vector into rows."""
    if not (stored := file.tensors.get(name)):
        raise file.error(f"lacks the tensor {name}; convert the model again")
    found = [math.prod(stored.shape)] if len(shape) == 1 else stored.shape
    if [size for size in found if size != 1] != [size for size in shape if size != 1]:
        raise file.error(f"has {name} as {list(stored.shape)}, but its metadata makes it {list(shape)}")
    if stored.type not in FLOAT_TYPES and (len(shape) == 1 or name.endswith(".bias") or stored.shape[-1] != shape[-1]):
        raise file.error(f"has {name} as {stored.type}, and only matrices may be quantized; use another file")
    return stored._replace(shape=shape)


def _unfused(file: GgufFile, prefix: str, wanted: Sequence[Wanted]) -> dict[str, TensorInfo]:
    """The parts of a layer's fused tensors, by the names that they would have had."""
    shapes, found = {each.name: each.shape for each in wanted if each.hf_name}, {}
    for fused, modules in _FUSED.items():
        for suffix in ("weight", "bias"):
            names, first = [f"{module}.{suffix}" for module in modules], 0
            if (name := f"{prefix}{fused}.{suffix}") in file.tensors and shapes.keys() >= set(names):
                whole = _find(file, name, (sum(shapes[part][0] for part in names), *shapes[names[0]][1:]))
                for part in names:
                    found[part] = whole.rows(first, first := first + shapes[part][0])
    return found
