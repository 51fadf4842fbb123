"""Builds a model from its weights."""

import hashlib
import logging
from typing import NamedTuple

import torch
from tqdm import tqdm

from tercet.model.checkpoint import gguf_parts
from tercet.model.config import ModelConfig
from tercet.model.pooling.sentence_modules import Dense
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.kernels.base import Kernels
from tercet_worker.layers.pooler import ACTIVATIONS, HeadLayer, Pooler, load_head_linear
from tercet_worker.layers.weights import WeightLoader, WeightSource
from tercet_worker.loading import gguf, pipeline
from tercet_worker.loading.cache_scales import is_cache_scale
from tercet_worker.loading.checkpoint import StoredWeights
from tercet_worker.loading.weights import DummyWeights, SafetensorsWeights
from tercet_worker.models import registry
from tercet_worker.models.base import CausalModel, PoolingModel
from tercet_worker.quantization.registry import ROUNDINGS

_log = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    model: CausalModel | PoolingModel
    config: ModelConfig
    num_values: int  # those that it holds: of this stage, if it is one, and none that were discarded
    quantized: bool  # as it is held; or it has experts on the CPU. Either way `num_values` does not tell its size
    checkpoint_digest: str | None  # None for random weights
    modules_digest: str | None  # of the weights that sentence-transformers saved apart; None unless it pools


def open_checkpoint(config: EngineConfig) -> StoredWeights | None:
    """None if the weights are to be random."""
    if config.load_format == "dummy":
        return None
    if gguf_parts(config.model.folder):
        return gguf.open_weights(config.model.folder)
    return SafetensorsWeights(config.model.folder, config.model.hf_config)


def rounding_for(config: EngineConfig, *, stays_quantized: bool) -> str | None:
    """A draft model or head may be quantized on disk where the model that it serves is not."""
    return config.quantization if config.quantization in ROUNDINGS and not stays_quantized else None


def load_model(
    config: EngineConfig, checkpoint: StoredWeights | None, kernels: Kernels, group: ParallelGroup
) -> LoadedModel:
    weights = checkpoint or DummyWeights(kernels.device, kernels.dtype)
    if checkpoint and config.dtype != "auto":
        checkpoint.dtype = getattr(torch, config.dtype)
    stays_quantized = bool(checkpoint and checkpoint.num_quantized) and registry.is_native(config.model)
    rounding = rounding_for(config, stays_quantized=stays_quantized)
    hidden = True if group.rank or group.ring or not checkpoint else None  # None shows it on a terminal
    taken: list[int] = []
    with tqdm(
        desc="Loading weights", total=weights.num_values, unit="", unit_scale=True, leave=False, disable=hidden
    ) as bar:

        def count(size: int) -> None:
            taken.append(size)
            bar.update(size)

        if checkpoint:
            checkpoint.on_read = count
        loader = WeightLoader(weights, kernels, group, rounding, expert_parallel=config.enable_expert_parallel)
        try:
            model = registry.build(config.model, loader)
        except KeyError as error:
            raise StartupError(f"The model's config.json lacks {error}; add it, or use --hf-overrides.") from None
    modules_digest = _add_sentence_modules(model.pooler, config, weights) if isinstance(model, PoolingModel) else None
    if group.ring:
        assert isinstance(model, CausalModel)
        model = pipeline.join_stages(model, checkpoint, group.ring)
    if checkpoint and not group.rank and group.stage.is_first:
        _report_cache_scales(checkpoint, kernels)
    num_values = sum(taken) if checkpoint else weights.num_values
    checkpoint_digest = checkpoint.finish() if checkpoint else None
    quantized = stays_quantized or bool(rounding) or config.cpu_experts
    return LoadedModel(model, config.model, num_values, quantized, checkpoint_digest, modules_digest)


def _report_cache_scales(checkpoint: StoredWeights, kernels: Kernels) -> None:
    if not kernels.has_fp8_cache:
        if checkpoint.has_cache_scales:
            _log.info("The checkpoint has scales for a quantized cache, which only --kv-cache-dtype fp8 uses")
    elif any(map(is_cache_scale, checkpoint.checksums)):
        _log.info("The cache is in FP8, with the checkpoint's scales")
    else:
        _log.warning("The cache is in FP8 with scales of 1, since none were found in the checkpoint")


def _add_sentence_modules(pooler: Pooler, config: EngineConfig, weights: WeightSource) -> str:
    """Those that sentence-transformers saved after the model. Returns a digest of their weights."""
    digest = hashlib.sha256()
    for module in pooler.spec.steps:
        if not isinstance(module, Dense):
            pooler.head.append(ACTIVATIONS["normalize"])
        elif config.load_format == "dummy":
            pooler.head.append(_dense(module, WeightLoader(weights, pooler.kernels)))
        else:
            own = SafetensorsWeights(config.model.folder / module.path, {})
            pooler.head.append(_dense(module, WeightLoader(own, pooler.kernels)))
            digest.update(own.finish().encode())
    return digest.hexdigest()


def _dense(module: Dense, loader: WeightLoader) -> HeadLayer:
    sizes = module.in_features, module.out_features
    linear = load_head_linear(loader.under("linear"), *sizes, module.activation, module.bias)
    if not module.residual:
        return linear
    bypass = ACTIVATIONS["identity"]
    if module.in_features != module.out_features:
        bypass = load_head_linear(loader.under("residual"), *sizes, bias=False)
    return lambda x: linear(x) + bypass(x)
