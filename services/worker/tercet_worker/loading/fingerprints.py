"""What tells one worker's answers from another's. Workers with one weights fingerprint are one version of a model."""

import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping
from pathlib import Path

import torch

import tercet_worker
from tercet import __version__
from tercet_worker.kernels.base import Kernels
from tercet_worker.loading.model import LoadedModel

_ARITHMETIC = "kernels", "layers", "models", "quantization", "distributed"
_IRRELEVANT = {
    # Where the files came from, and how they are stored. The tensors that were read show what became of these.
    *("_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "transformers_weights"),
    *("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config", "compression_config"),
    # For training, or for other programs.
    *("initializer_range", "gradient_checkpointing", "pretraining_tp", "use_cache", "transformers.js_config"),
    *("_attn_implementation", "_attn_implementation_autoset", "unsloth_version", "unsloth_fixed"),
}


def of_weights(loaded: LoadedModel, quantization: str | None, *, native: bool) -> str:
    """The configuration counts too: the same tensors under another rotary base are another model."""
    model = loaded.config
    runs_own_code = model.trust_remote_code and not native
    return _digest(
        loaded.checkpoint_digest,
        _relevant(model.hf_config),
        [path.read_bytes().hex() for path in sorted(model.folder.glob("*.py"))] if runs_own_code else [],
        model.media and _relevant(model.media.processors),
        repr(model.pooling),
        loaded.modules_digest,
        quantization,
    )


def of_numerics(kernels: Kernels, dtype: torch.dtype, ranks: int, *, native: bool, whole_experts: bool = False) -> str:
    modules = None if native else importlib.metadata.version("transformers")
    cache = [str(kernels.cache_dtype)] if kernels.has_fp8_cache else []  # its scales count among the weights
    build = __version__, _sources_digest(Path(tercet_worker.__file__).parent)
    return _digest(build, kernels.name, kernels.hardware, str(dtype), ranks, modules, whole_experts, *cache)


@functools.cache
def _sources_digest(package: Path) -> str:
    """Builds between two releases have one version. Those that sum differently must not share cached blocks."""
    paths = sorted(path for name in _ARITHMETIC for path in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def of_stages(numerics: list[str], chosen_layers: str | None) -> str:
    """Like stages have the numerics of one. Between unlike ones, the cut decides which hardware computes a layer."""
    return numerics[0] if len(set(numerics)) == 1 else _digest(numerics, chosen_layers)


def _is_irrelevant(key: str, value: object) -> bool:
    """A rate of dropout is for training. A switch with such a name, as ESM has, may do anything."""
    return key in _IRRELEVANT or (key.endswith(("dropout", "dropout_prob", "pdrop")) and not isinstance(value, bool))


def _relevant(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _relevant(part) for key, part in value.items() if not _is_irrelevant(str(key), part)}
    return int(value) if isinstance(value, float) and value.is_integer() else value  # some tools write 1e4 as 10000


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
