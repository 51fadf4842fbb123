"""Sets up speculation as the flags ask, with any draft model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from tercet.model import checkpoint
from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK
from tercet_worker.engine import profiling
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.model_runner import ModelRunner
from tercet_worker.engine.speculation.costs import CPU_COSTS, CPU_QUANTIZED_COSTS, GPU_COSTS, AttentionCost
from tercet_worker.engine.speculation.draft_model import DraftModelProposer
from tercet_worker.engine.speculation.head import HeadProposer
from tercet_worker.engine.speculation.head_runner import HeadRunner
from tercet_worker.engine.speculation.ngram import NgramProposer
from tercet_worker.engine.speculation.planner import SpeculationPlanner
from tercet_worker.engine.speculation.proposer import Proposer
from tercet_worker.kernels.base import Kernels
from tercet_worker.kv_cache.spec import KVCacheSpec, SlidingWindowSpec, StateSpec
from tercet_worker.layers.experts import MixtureOfExperts
from tercet_worker.loading import sizing
from tercet_worker.loading.draft_head import LoadedHead, has_prediction_layer
from tercet_worker.loading.model import LoadedModel, load_model, open_checkpoint
from tercet_worker.models import registry
from tercet_worker.models.base import CausalModel
from tercet_worker.models.draft_heads import eagle3_config


def with_method(config: EngineConfig) -> EngineConfig:
    """With the method that the draft's own config.json calls for, as in vLLM. Refuses what cannot go with it."""
    if not (asked := config.speculation) or asked.method == "none":
        return config
    if config.model.pooling:
        raise StartupError("A pooling model generates nothing to speculate on; drop --speculative-config.")
    if config.model.transcribes:
        raise StartupError("Tercet does not speculate for a speech model; drop --speculative-config.")
    method, folder = asked.method, config.draft_folder
    if folder and method != "mtp":
        found = eagle3_config.method_of(checkpoint.read_json(folder / "config.json"))
        if found not in (None, "eagle3"):
            raise StartupError(f"{folder} is for the method {found}, which is not supported; use an EAGLE-3 head.")
        is_itself = folder == config.model.folder and config.load_format != "dummy"
        method = found or ("mtp" if is_itself and has_prediction_layer(config.model) else method)
    if method != "ngram" and config.pipeline_parallel_size > 1:
        raise StartupError(f"The method {method} cannot go with --pipeline-parallel-size; use the method ngram.")
    return replace(config, speculation=asked._replace(method=method))


def load_draft(config: EngineConfig, kernels: Kernels) -> LoadedModel | None:
    target, folder = config.model, config.draft_folder
    if not (folder and config.speculation and config.speculation.method == "draft_model"):
        return None
    hf_config = checkpoint.read_config(folder, {})
    draft = replace(target, folder=folder, hf_config=hf_config, media=None)
    if config.tensor_parallel_size > 1:
        raise StartupError("A draft model cannot go with --tensor-parallel-size; use the method ngram.")
    if not (registry.is_native(draft) and registry.is_native(target)):
        raise StartupError("A draft model, and the model that it serves, must be native; use the method ngram.")
    if draft.vocab_size != target.vocab_size:
        sizes = f"{draft.vocab_size} tokens, and the model {target.vocab_size}"
        raise StartupError(f"The draft model has {sizes}; choose one with the same vocabulary.")
    config = replace(config, model=draft)
    return load_model(config, open_checkpoint(config), kernels, SINGLE_RANK)


def make_planner(
    config: EngineConfig, engine: Engine, target: LoadedModel, draft: LoadedModel | LoadedHead | None, overlap: bool
) -> SpeculationPlanner | None:
    """It is on by default only where a step's shape can change no bit of an answer, and the costs were measured."""
    same_bits = registry.is_native(config.model) and target.model.kernels.name == "cpu"
    by_default = same_bits and not config.model.pooling
    asked = config.speculation or SpeculativeConfig("ngram" if by_default else "none")
    if asked.method == "none":
        return None
    costs = GPU_COSTS if overlap else CPU_QUANTIZED_COSTS if target.quantized else CPU_COSTS
    (in_experts, chosen), active = _expert_values(target.model), active_values(target.model, target.num_values)
    if in_experts:
        costs = replace(costs, expert_share=chosen / active, expert_chance=chosen / in_experts)

    def attention_cost(hf_config: Mapping[str, Any], specs: Iterable[KVCacheSpec]) -> AttentionCost:
        """The unit is a step of the target."""
        heads, kv_heads, head_size = registry.estimate_heads(hf_config)
        per_token = (costs.query_weight * heads + costs.key_weight * kv_heads) * head_size / active
        windows, state_values = [], 0
        for spec in specs:
            if isinstance(spec, StateSpec):
                state_values += sum(map(math.prod, spec.shapes))
            else:
                windows.append(spec.window if isinstance(spec, SlidingWindowSpec) else 0)
        return AttentionCost(per_token, windows, (costs.query_weight + costs.key_weight) * state_values / active)

    proposer: Proposer
    if isinstance(draft, LoadedHead):
        assert isinstance(engine.runner, HeadRunner)
        head = draft.model.head
        cost = active_values(head, draft.num_values + head.values_read) / active
        attention = attention_cost(target.config.hf_config, [head.attention.cache_spec])
        proposer = HeadProposer(engine.runner, engine.scheduler.kv_cache_manager, cost, attention)
    elif draft:
        assert isinstance(draft.model, CausalModel)
        limits, record = sizing.draft_config(draft.model, engine.scheduler.config), not config.enforce_eager
        runner = ModelRunner(draft.model, limits, record=record, graphs=overlap and record)
        if overlap:
            profiling.dummy_run(runner, draft.model, limits)
            profiling.profile_run(runner, draft.model, limits)
        attention = attention_cost(draft.config.hf_config, draft.model.cache_specs)
        proposer = DraftModelProposer(runner, limits, active_values(draft.model, draft.num_values) / active, attention)
    else:
        proposer = NgramProposer(asked.prompt_lookup_min, asked.prompt_lookup_max, asked.num_speculative_tokens)
    attention = attention_cost(target.config.hf_config, target.model.cache_specs)
    return SpeculationPlanner(proposer, asked.num_speculative_tokens, costs, attention)


def _expert_values(model: nn.Module) -> tuple[int, int]:
    """The weights in all routed experts, and in those of one token."""
    layers = [module for module in model.modules() if isinstance(module, MixtureOfExperts)]
    total = sum(layer.values_per_expert * layer.num_experts for layer in layers)
    return total, sum(layer.values_per_expert * layer.routing.top_k for layer in layers)


def active_values(model: nn.Module, num_values: int) -> int:
    """Of all its weights, those that a step of one row reads."""
    in_experts, chosen = _expert_values(model)
    return max(1, num_values - in_experts) + chosen
