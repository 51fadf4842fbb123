"""Builds transformers' own modules for a checkpoint, and fills them from it."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tercet.model import hf_config
from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet_worker.layers.rotary import FULL, SLIDING
from tercet_worker.layers.weights import Checkpoint, WeightLoader, missing_tensor, unused_tensor, wrong_shape

_OLD_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq", ".position_ids")
_CAUSAL = "AutoModelForCausalLM"
_KINDS = {
    _CAUSAL: ("MODEL_FOR_CAUSAL_LM_MAPPING", "a causal language model"),
    "AutoModel": ("MODEL_MAPPING", "an encoder or a decoder alone"),
    "AutoModelForTextEncoding": ("MODEL_FOR_TEXT_ENCODING_MAPPING", "a text encoder"),
    "AutoModelForSequenceClassification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "a sequence classifier"),
    "AutoModelForTokenClassification": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", "a token classifier"),
}


class UnsupportedModel(StartupError):
    """The fallback cannot run it rightly."""


def unsupported_model(config: Any, reason: str, remedy: str = "choose another model") -> StartupError:
    return UnsupportedModel(f"The model type {config.model_type!r} is not supported, as {reason}; {remedy}.")


@contextmanager
def as_startup_error(attempt: str) -> Iterator[None]:
    """A model's code may raise anything. The cause stays attached, for the debug log."""
    try:
        yield
    except StartupError:
        raise
    except torch.OutOfMemoryError as error:
        raise StartupError("The model does not fit in the device's free memory; choose a smaller one.") from error
    except Exception as error:
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        raise StartupError(
            f"transformers cannot {attempt} ({type(error).__name__}: {cause}); "
            "check that config.json is right and belongs to the weights."
        ) from error


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Weights arrive widened, and transformers must not look for quantized ones."""
    return {
        key: _without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def find_architecture(model: ModelConfig, auto_class: str = _CAUSAL) -> tuple[Any, Any]:
    """transformers' model class and configuration."""
    settings = _without_quantization(model.hf_config.get(hf_config.AS_SAVED) or model.hf_config)
    name, remote = settings.get("model_type"), settings.get("auto_map") or {}
    remote = remote if auto_class in remote else {}
    if name == "mistral" and "layer_types" in settings:  # as AutoConfig has it
        name = settings["model_type"] = "ministral"
    trusted = remote if model.trust_remote_code else {}
    if "AutoConfig" in trusted:
        config_class = get_class_from_dynamic_module(trusted["AutoConfig"], model.folder)
    elif name in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[name]
    elif remote and not trusted:
        raise StartupError(
            f"The model type {name!r} needs the checkpoint's own code; read it, then pass --trust-remote-code."
        )
    else:
        raise StartupError(
            f"The model type {name!r} is not supported, as transformers {transformers.__version__} does not know it; "
            "upgrade transformers, or choose another model."
        )
    config = config_class.from_dict(copy.deepcopy(settings))
    if trusted:
        return get_class_from_dynamic_module(trusted[auto_class], model.folder), config
    mapping, kind = _KINDS[auto_class]
    classes = getattr(transformers, mapping)
    if auto_class == _CAUSAL and config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING  # the class that saved it, to be given text alone
    if (config.is_encoder_decoder and auto_class in (_CAUSAL, "AutoModel")) or config_class not in classes:
        raise unsupported_model(config, f"it is not {kind}")
    return classes[config_class], config


def check_architecture(model_class: Any, config: Any, context_len: int) -> None:
    """Refuse what the configuration alone gives away, before any weight is read."""
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - {FULL, SLIDING}:
        raise unsupported_model(config, f"it has {' and '.join(sorted(others))} layers")
    if getattr(text, "alibi", False):
        raise unsupported_model(config, "it uses ALiBi")
    if getattr(text, "attn_temperature_tuning", False) and context_len >= text.floor_scale:
        reason = "it scales queries by their place in a step and not by their position"
        raise unsupported_model(config, reason, f"set --max-model-len to {text.floor_scale - 1}")
    if not model_class.is_backend_compatible():
        raise unsupported_model(config, "it does not use transformers' attention interface")
    rotary = getattr(text, "rope_parameters", None) or {}
    for table in [part for part in rotary.values() if isinstance(part, Mapping)] or [rotary]:  # by layer type, or one
        # Past a threshold these change every position's angles, which would outdate the cached keys.
        kind = table.get("rope_type", "default")
        by_length = kind == "longrope" or (kind != "default" and "long_mscale" in table)  # PhiMoE's amplitude
        if by_length or "dynamic" in kind:
            fixed = table["original_max_position_embeddings"] if by_length else text.max_position_embeddings
            if context_len > fixed:
                reason = f"its {kind} rotary depends on a sequence's length past {fixed} tokens"
                raise unsupported_model(config, reason, f"set --max-model-len to {fixed}")


@dataclass(frozen=True)
class _LazyTensor:
    """Stands in for a safetensors slice, which transformers reads with `slice[...].to(device, dtype)`.

    The device that it asks for is ignored: it is always the CPU unless `accelerate` is installed, and the whole
    model would pass through the host's memory.
    """

    weights: Checkpoint
    name: str
    device: torch.device

    def __getitem__(self, _: object) -> Self:
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> Tensor:
        return self.weights.read(self.name).to(self.device, dtype, copy=True)


@contextmanager
def _quietly() -> Iterator[None]:
    """We show the progress, and transformers' report says that missing weights were made up, which we refuse."""
    logs = transformers.logging
    verbosity, had_bar = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bar:
            logs.enable_progress_bar()


def load_modules(
    model_class: Any, config: Any, loader: WeightLoader, attention: str | None, *, other_heads: bool = False
) -> Any:
    """transformers does the renaming, the fusing of experts and the tying, which differ by family and by release.

    With `other_heads`, the checkpoint may have been saved for another task than `model_class`'s.
    """
    weights, device = loader.weights, loader.kernels.device
    assert isinstance(weights, Checkpoint)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would read ahead of the fusing, and race in `weights`
    with _quietly():
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict={name: _LazyTensor(weights, name, device) for name in weights.names},
            dtype=loader.kernels.activation_dtype,
            attn_implementation=attention,
            generation_config=transformers.GenerationConfig(),
            use_kernels=False,  # they would be fetched from the hub
            ignore_mismatched_sizes=True,  # to have them in the report
            output_loading_info=True,
        )
    if report["mismatched_keys"]:
        raise wrong_shape(*min(report["mismatched_keys"]))
    missing, unused = report["missing_keys"], [n for n in report["unexpected_keys"] if not n.endswith(_OLD_BUFFERS)]
    if other_heads:
        # A bare model's own pooler is never read. A classifier's is under the body's prefix, or is part of its head.
        missing = [name for name in missing if model.base_model is not model or not name.startswith("pooler.")]
        body = tuple(f"{name}." for name, _ in model.base_model.named_children())
        unused = [name for name in unused if name.removeprefix(f"{model.base_model_prefix}.").startswith(body)]
    if missing:
        raise missing_tensor(min(missing))
    if unused:
        raise unused_tensor(min(unused))
    weights.discard("")  # the rest are ones that the model's class declares needless
    return model.requires_grad_(False).to(device)
