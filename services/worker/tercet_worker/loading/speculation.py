"""Sets up speculation as the flags ask, with any draft model."""

from dataclasses import replace
from typing import NamedTuple, cast

from tercet.model import checkpoint, vision
from tercet.runtime.engine_args import SpeculativeConfig
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK
from tercet_worker.engine import profiling
from tercet_worker.engine.model_runner import ModelRunner
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.speculation.costs import CPU_COSTS, CPU_INT8_COSTS, GPU_COSTS, AttentionCost, CostModel
from tercet_worker.engine.speculation.draft_model import DraftModelProposer
from tercet_worker.engine.speculation.ngram import NgramProposer
from tercet_worker.engine.speculation.planner import SpeculationPlanner
from tercet_worker.engine.speculation.proposer import Proposer
from tercet_worker.kernels.base import Kernels
from tercet_worker.loading import backends
from tercet_worker.models import registry
from tercet_worker.models.base import CausalModel, Model
from tercet_worker.models.dummy import DummyWeights
from tercet_worker.models.families import Config
from tercet_worker.models.weights import Weights


class DraftModel(NamedTuple):
    model: CausalModel
    num_values: int
    config: Config


def load_draft(options: EngineConfig, kernels: Kernels, context_len: int) -> DraftModel | None:
    if options.model.pooling and options.speculation and options.speculation.method != "none":
        raise StartupError("A pooling model generates nothing to speculate on; drop --speculative-config.")
    if options.draft_folder is None:
        return None
    config = checkpoint.read_config(options.draft_folder, {})
    if options.tensor_parallel_size > 1:
        raise StartupError("A draft model cannot go with --tensor-parallel-size; use the method ngram.")
    if not all(registry.is_native(one, options.model.trust_remote_code) for one in (config, options.model.hf_config)):
        raise StartupError("A draft model, and the model that it serves, must be native; use the method ngram.")
    if config["vocab_size"] != options.model.vocab_size:
        sizes = f"{config['vocab_size']} tokens, and the model {options.model.vocab_size}"
        raise StartupError(f"The draft model has {sizes}; choose one with the same vocabulary.")
    dummy = options.load_format == "dummy"
    source = DummyWeights(kernels.device, kernels.dtype) if dummy else Weights(options.draft_folder, config)
    images = vision.describe(options.draft_folder, config)
    own = replace(options, model=replace(options.model, folder=options.draft_folder, hf_config=config, vision=images))
    model = registry.build(own, cast(Weights, source), kernels, context_len, SINGLE_RANK)
    if isinstance(source, Weights):
        source.finish()
    return DraftModel(model, source.num_values, config)


def make_planner(
    options: EngineConfig,
    model: Model,
    config: SchedulerConfig,
    draft: DraftModel | None,
    num_values: int,
    *,
    async_scheduling: bool,
) -> SpeculationPlanner | None:
    """Unasked, only where the shape of a step can change no bit of an answer, and where the costs were measured."""
    by_default = model.kernels.name == "cpu" and not options.model.pooling and backends.is_native(options)
    asked = options.speculation or SpeculativeConfig(
        "ngram" if by_default and options.tensor_parallel_size <= 2 else "none"
    )
    proposer: Proposer
    if asked.method == "none":
        return None
    costs = GPU_COSTS if async_scheduling else CPU_INT8_COSTS if options.quantization else CPU_COSTS
    if draft:
        config, record = replace(config, max_loras=0), not options.enforce_eager
        runner = ModelRunner(draft.model, config, record=record, graphs=async_scheduling and record)
        if async_scheduling:
            profiling.profile_run(runner, draft.model, config)
        attention = _attention_cost(draft.model, draft.config, costs, num_values)
        proposer = DraftModelProposer(runner, config, draft.num_values / num_values, attention)
    else:
        proposer = NgramProposer(asked.prompt_lookup_min, asked.prompt_lookup_max, asked.num_speculative_tokens)
    attention = _attention_cost(model, options.model.hf_config, costs, num_values)
    return SpeculationPlanner(proposer, asked.num_speculative_tokens, costs, attention)


def _attention_cost(model: Model, config: Config, costs: CostModel, num_values: int) -> AttentionCost:
    """`num_values` are the served model's, whose steps are the unit."""
    heads, kv_heads, head_size = registry.head_shape(config)
    per_token = (costs.query_weight * heads + costs.key_weight * kv_heads) * head_size / num_values
    return AttentionCost(per_token, model.windows or [0] * model.cache_shape(1).num_layers)
