"""Fits a native decoder to the tensors that its checkpoint really has, as transformers' loader does."""

from dataclasses import replace

from tercet_worker.models.base import WeightSource
from tercet_worker.models.families import Architecture
from tercet_worker.models.tensor_names import LM_HEAD, canonical_name, is_vision_tensor
from tercet_worker.models.weights import Weights


def fit(arch: Architecture, weights: WeightSource) -> Architecture:
    """Gives the tensors their usual names. Of two that are tied either will do, and two that differ are not tied."""
    if not isinstance(weights, Weights):
        return arch
    weights.rename(lambda name: None if is_vision_tensor(name) else canonical_name(name))
    table = f"{arch.body}embed_tokens.weight"
    if arch.tied_head and LM_HEAD in weights.names:
        if table not in weights.names:
            weights.rename(lambda name: table if name == LM_HEAD else name)
        elif not weights.are_equal(table, LM_HEAD):
            return replace(arch, tied_head=False)
    return arch
