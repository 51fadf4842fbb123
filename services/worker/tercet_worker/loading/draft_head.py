"""Finds a draft head's weights before the model's are read, and builds the head afterwards."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from tercet.model.checkpoint import gguf_parts, read_config
from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.loading.checkpoint import StoredWeights
from tercet_worker.loading.model import LoadedModel, rounding_for
from tercet_worker.loading.weights import DummyWeights, SafetensorsWeights
from tercet_worker.models import registry
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.draft_heads import eagle3_config
from tercet_worker.models.draft_heads.base import DecoderWithHead, DraftHead
from tercet_worker.models.draft_heads.eagle3 import Eagle3Head
from tercet_worker.models.draft_heads.prediction import PredictionLayer

_log = logging.getLogger(__name__)


class HeadSource(NamedTuple):
    build: Callable[[Decoder, WeightLoader], DraftHead]
    checkpoint: StoredWeights | None  # None if the weights are to be random


class LoadedHead(NamedTuple):
    model: DecoderWithHead
    num_values: int  # of the head alone
    quantized: bool

    def added_to(self, target: LoadedModel) -> LoadedModel:
        num_values, quantized = target.num_values + self.num_values, target.quantized or self.quantized
        return target._replace(model=self.model, num_values=num_values, quantized=quantized)


def has_prediction_layer(model: ModelConfig) -> bool:
    family = registry.native_decoder(model.hf_config)
    names = family.prediction_names(family.with_defaults(model.hf_config)) if family else None
    if not names or gguf_parts(model.folder):
        return False
    return any(map(names.own_name, SafetensorsWeights(model.folder, model.hf_config).names))


def open_head(config: EngineConfig, checkpoint: StoredWeights | None) -> HeadSource | None:
    """`checkpoint` is the model's, with nothing taken yet. None if the method has no head."""
    if not (config.speculation and (method := config.speculation.method) in ("mtp", "eagle3")):
        return None
    if not (registry.is_native(config.model) and (family := registry.native_decoder(config.model.hf_config))):
        raise StartupError(f"The method {method} needs one of the native architectures; use the method ngram.")
    if method == "mtp":
        return _open_prediction_layer(config, family, checkpoint)
    assert config.draft_folder
    own = eagle3_config.read(config.draft_folder, family.with_defaults(config.model.hf_config)["num_hidden_layers"])
    weights = SafetensorsWeights(config.draft_folder, own) if checkpoint else None
    return HeadSource(lambda decoder, loader: Eagle3Head(decoder, own, loader), weights)


def _open_prediction_layer(config: EngineConfig, family: type[Decoder], checkpoint: StoredWeights | None) -> HeadSource:
    hf_config, folder = config.model.hf_config, config.draft_folder or config.model.folder
    if (names := family.prediction_names(family.with_defaults(hf_config))) is None:
        raise StartupError(
            f"A {hf_config['model_type']} model has no multi-token prediction layer that Tercet can run; "
            "use the method eagle3 or ngram."
        )
    if gguf_parts(folder):
        raise StartupError("A GGUF file's multi-token prediction layer is not read; use the method ngram.")
    if checkpoint:
        if folder != config.model.folder:
            checkpoint = SafetensorsWeights(folder, read_config(folder, {}))
        checkpoint = checkpoint.subset(lambda name: names.own_name(name) is not None)
        checkpoint.rename(names.own_name)
        if f"{names.projection}.weight" not in checkpoint.names:
            raise StartupError(
                f"{folder} has no multi-token prediction layer (no {names.projection}.weight), which fine-tuning and "
                "quantizing often drop; give a checkpoint that has it as the speculative model, or use ngram."
            )
    return HeadSource(lambda decoder, loader: PredictionLayer(decoder, names, loader), checkpoint)


def load_head(config: EngineConfig, source: HeadSource, target: LoadedModel, group: ParallelGroup) -> LoadedHead:
    """It can change no answer, so it is no part of the weights' fingerprint."""
    decoder = target.model
    assert isinstance(decoder, Decoder)
    kernels, checkpoint, taken = decoder.kernels, source.checkpoint, list[int]()
    weights = checkpoint or DummyWeights(kernels.device, kernels.dtype)
    if checkpoint:
        checkpoint.on_read = taken.append
    stays_quantized = bool(checkpoint and checkpoint.num_quantized)
    rounding = rounding_for(config, stays_quantized=stays_quantized)
    loader = WeightLoader(weights, kernels, group, rounding, expert_parallel=config.enable_expert_parallel)
    try:
        head = source.build(decoder, loader)
    except KeyError as error:
        raise StartupError(f"The draft head's config.json lacks {error}; download it again.") from None
    if checkpoint:
        checkpoint.finish()
    num_values = sum(taken) if checkpoint else weights.num_values
    _log.info("Drafting with a head of %.0f million weights", num_values / 1e6)
    return LoadedHead(DecoderWithHead(decoder, head), num_values, stays_quantized)
