"""Picks a pooling model's implementation, and adds the modules that sentence-transformers saved after it."""

import hashlib

from tercet.model.pooling.sentence_modules import Dense
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.kernels.base import Kernels
from tercet_worker.layers.pooler import ACTIVATIONS, Pooled, Step, projection
from tercet_worker.models import registry
from tercet_worker.models.base import PoolingModel, WeightSource
from tercet_worker.models.encoder import Encoder
from tercet_worker.models.encoder_families import ACTIVATIONS as ENCODER_ACTIVATIONS
from tercet_worker.models.encoder_families import ENCODER_FAMILIES
from tercet_worker.models.families import FAMILIES
from tercet_worker.models.pooled_decoder import PooledDecoder
from tercet_worker.models.weights import Weights


def _has_own_code(options: EngineConfig) -> bool:
    """Such a model often keeps the type of the one that it changes."""
    return options.model.trust_remote_code and "AutoModel" in (options.model.hf_config.get("auto_map") or {})


def is_native(options: EngineConfig) -> bool:
    assert options.model.pooling
    config = options.model.hf_config
    if _has_own_code(options):
        return False
    if options.model.pooling.causal:
        return registry.is_native(config)
    if (family := ENCODER_FAMILIES.get(config.get("model_type", ""))) is None:
        return False
    return family.complete(config)["hidden_act"] in ENCODER_ACTIVATIONS and options.model.pooling.head != "vocabulary"


def build(
    options: EngineConfig, weights: Weights, kernels: Kernels, context_len: int, shard: ParallelGroup
) -> PoolingModel:
    """As `registry.build`."""
    assert options.model.pooling
    model, digest = _body(options, weights, kernels, context_len, shard), hashlib.sha256()
    for module in options.model.pooling.steps:
        if not isinstance(module, Dense):
            model.steps.append(ACTIVATIONS["normalize"])
        elif options.load_format == "dummy":
            model.steps.append(_dense(module, weights, kernels))
        else:
            own = Weights(options.model.folder / module.path, {})
            model.steps.append(_dense(module, own, kernels))
            digest.update(own.finish().encode())
    model.digest = digest.hexdigest()
    return model


def _body(options: EngineConfig, weights: Weights, kernels: Kernels, context_len: int, shard: ParallelGroup) -> Pooled:
    config, spec, native = options.model.hf_config, options.model.pooling, is_native(options)
    assert spec
    kind, int8 = config.get("model_type", ""), options.quantization == "int8"
    if native and spec.causal:
        arch = FAMILIES[kind].describe(FAMILIES[kind].complete(config))
        return PooledDecoder(arch, spec, options.model.folder, weights, kernels, context_len, shard, int8=int8)
    if shard.size > 1:
        raise StartupError(f"Tercet cannot split this {kind} model for pooling; set --tensor-parallel-size to 1.")
    # transformers no longer reads this key, and would run such a model with the wrong positions.
    positions = config.get("position_embedding_type") or "absolute"
    if kind in ENCODER_FAMILIES and positions != "absolute" and not _has_own_code(options):
        raise StartupError(
            f"The position_embedding_type {positions!r} is not supported; if the checkpoint has code of its own, "
            "read it, then pass --trust-remote-code."
        )
    if native:
        return Encoder(ENCODER_FAMILIES[kind], config, spec, weights, kernels, int8=int8)
    from tercet_worker.models.pooling_fallback import TransformersPooled  # importing transformers takes seconds

    return TransformersPooled(options, spec, weights, kernels)


def _dense(module: Dense, weights: WeightSource, kernels: Kernels) -> Step:
    shape = module.out_features, module.in_features
    bias = weights.take("linear.bias", module.out_features) if module.bias else None
    linear = projection(kernels, weights.take("linear.weight", *shape), bias, module.activation)
    if not module.residual:
        return linear
    bypass = ACTIVATIONS["identity"]
    if module.in_features != module.out_features:
        bypass = projection(kernels, weights.take("residual.weight", *shape))
    return lambda x: linear(x) + bypass(x)
