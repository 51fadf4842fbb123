"""How many tensor-parallel ranks a model can have on a CPU, and is none the worse for. It reads no weight.

The gRPC process has no torch, so it runs this module as a program, before it starts the ranks.
"""

import json
import math
import pickle
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.kernels.base import Gate, Matrix
from tercet_worker.kernels.quantized_weight import as_parts
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.kv_cache.plan import tensor_bytes
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.loading import sizing, speculation
from tercet_worker.loading.model import open_checkpoint
from tercet_worker.models import registry
from tercet_worker.models.decoder import Decoder

_CPU, _META = torch.device("cpu"), torch.device("meta")
_PROCESS_BYTES = 1 << 30
"""What a rank takes beside its weights and its cache."""


class _Shapes:
    """Weights with no values."""

    names = ()
    num_values = 0

    def take(self, name: str, *shape: int) -> Tensor:
        self.num_values += math.prod(shape)
        return torch.empty(shape, device=_META)

    take_weight = take

    def discard(self, *suffixes: str) -> None:
        pass


class ShapeKernels(ReferenceKernels):
    """For the meta device, where copying is slow. A model may have 50,000 matrices."""

    def matrix(self, weights: Any, bias: Tensor | None = None, gate: Gate | None = None) -> Matrix:
        parts = as_parts(weights)
        return Matrix(parts[0].shape[1], sum(part.shape[0] for part in parts) // (2 if gate else 1), gate)


def choose(config: EngineConfig, counts: Sequence[int], layer_bytes_per_rank: int) -> tuple[int, str]:
    """The first of `counts` that will do, or 1; and what is wrong with the one before it, if there is one."""
    if config.kernels != "cpu" and torch.cuda.is_available():
        return 1, "it has a GPU"
    if not registry.is_native(config.model):
        return 1, "the model runs through transformers"
    whole, num_values = _build(config, SINGLE_RANK)
    weight_bytes = _weight_bytes(config)
    value_bytes, table_values = weight_bytes / num_values, whole.vocab_size * whole.hidden_size
    in_layers = speculation.active_values(whole, num_values) - table_values * (1 if whole.tied else 2)
    # The cache gets at most half of what the weights leave, unless its size is given.
    cache_room = config.kv_cache_memory_bytes or 2 * sizing.CPU_CACHE_BYTES
    spare = sizing.allowed_bytes(config, _CPU, SINGLE_RANK) - weight_bytes - cache_room

    def problem(count: int) -> str:
        if in_layers * value_bytes / len(whole.layers) < (count - 1) * layer_bytes_per_rank:
            return "the model's layers are too small to gain from more"
        try:
            part, _ = _build(config, ParallelGroup(count - 1, count))  # the last rank has any remainder
        except StartupError:
            return f"the model does not divide among {count}"
        if _block_bytes(config, part) * count > 1.01 * _block_bytes(config, whole):
            return f"{count} would hold copies of the cache, which would have room for fewer tokens"
        if count * (_PROCESS_BYTES + table_values * max(2, value_bytes)) > spare:  # each has the embedding table
            return f"{count} would leave too little memory"
        return ""

    reason = ""
    for count in counts:
        if not (found := problem(count)):
            return count, reason
        reason = found
    return 1, reason


def _build(config: EngineConfig, group: ParallelGroup) -> tuple[Decoder, int]:
    """With the number of values in the whole model."""
    shapes, kernels = _Shapes(), ShapeKernels(_META, torch.bfloat16)
    loader = WeightLoader(shapes, kernels, group, expert_parallel=config.enable_expert_parallel)
    model = registry.build(config.model, loader)
    assert isinstance(model, Decoder)
    return model, shapes.num_values


def _weight_bytes(config: EngineConfig) -> int:
    checkpoint = open_checkpoint(config)
    assert checkpoint
    dtype = checkpoint.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    held = config.quantization or (checkpoint.quantization if checkpoint.num_quantized else None)
    return sizing.check_fit(replace(config, quantization=held), checkpoint, dtype, _CPU, SINGLE_RANK)


def _block_bytes(config: EngineConfig, model: Decoder) -> int:
    return sum(sum(tensor_bytes(spec, config.block_size, 2)) for spec in model.cache_specs)


if __name__ == "__main__":
    print(json.dumps(choose(*pickle.load(sys.stdin.buffer))))
