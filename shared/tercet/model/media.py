"""What render and worker must agree on about a model that takes images, video or audio, read from its files."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet.model.checkpoint import read_optional_json
from tercet.model.hf_config import AS_SAVED
from tercet.runtime.errors import StartupError, quoted

IMAGE, VIDEO, AUDIO = KINDS = "image", "video", "audio"
WHISPER, THROUGH_TRANSFORMERS = "whisper", "transformers"

_FAMILIES: dict[str, tuple[str, tuple[str, ...]]] = {
    "idefics3": ("idefics3", (IMAGE,)),
    "smolvlm": ("idefics3", (IMAGE, VIDEO)),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("qwen3_vl", (IMAGE, VIDEO))),
    "gemma3": ("gemma3", (IMAGE,)),
    "gemma4": ("gemma4", (IMAGE, AUDIO)),
    "mistral3": ("mistral3", (IMAGE,)),
    "qwen2_audio": ("qwen2_audio", (AUDIO,)),
    "whisper": (WHISPER, (AUDIO,)),
    # Their rows only stand in for tokens. One that also changes positions or masks would be answered wrongly.
    **dict.fromkeys(("llava", "llava_next", "vipllava"), (THROUGH_TRANSFORMERS, (IMAGE,))),
}
"""By `model_type`: whose encoders and processors it has, and what they take."""
_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_VISION_DEFAULTS: dict[str, dict[str, Any]] = {
    "idefics3": _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    "gemma3": _SIGLIP,
    "qwen3_vl": {
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    },
    "gemma4": {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10240,
    },
    "mistral3": {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
    },
}
_AUDIO_DEFAULTS = {
    "num_mel_bins": 128,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "d_model": 1280,
    "activation_function": "gelu",
    "max_source_positions": 1500,
}
VIDEO_SAMPLING_KEYS, VIDEO_LOADER_KEYS = ("num_frames", "fps"), ("backend", "video_backend", "frame_recovery")
"""Of vLLM's `media_io_kwargs` for video. The latter only choose how it decodes."""
MAX_QWEN_ROWS = 16384
"""Of one image: what the published models allow. A GPU keeps room for it."""
GEMMA4_ROWS = 70, 140, 280, 560, 1120
"""The most rows of an image that the model was trained to take."""


@dataclass(frozen=True)
class MediaSpec:
    family: str
    config: Mapping[str, Any]  # config.json in its nested form
    processors: Mapping[str, Mapping[str, Any]]  # the settings of the processor of each kind that is taken

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(self.processors)

    @property
    def vision(self) -> dict[str, Any]:
        """`vision_config`, with what it leaves out."""
        return _VISION_DEFAULTS[self.family] | _stated(self.config.get("vision_config"))

    @property
    def audio(self) -> dict[str, Any]:
        """The same, of an encoder like Whisper's."""
        return _AUDIO_DEFAULTS | _stated(self.config.get("audio_config", self.config))

    def token_id(self, name: str, default: int) -> int:
        """Configurations have two spellings of such a key."""
        keys = f"{name}_token_id", f"{name}_token_index"
        return next((value for key in keys if (value := self.config.get(key)) is not None), default)


def describe(folder: Path, hf_config: Mapping[str, Any], limits: Mapping[str, Any]) -> MediaSpec | None:
    """None for a model that is served for text alone. `limits` is --limit-mm-per-prompt, in which 0 drops a kind."""
    for kind, limit in limits.items():
        if kind not in KINDS:
            raise StartupError(f"--limit-mm-per-prompt cannot set {quoted(kind)}; it takes {', '.join(KINDS)}.")
        if type(limit) is not int or limit < 0:
            raise StartupError(f'--limit-mm-per-prompt takes whole numbers, as in {{"image": 4}}; mend {kind!r}.')
    config = hf_config.get(AS_SAVED, hf_config)
    family, kinds = _FAMILIES.get(config.get("model_type", ""), ("", ()))
    if family != WHISPER:
        towers = {kind: "audio_config" if kind == AUDIO else "vision_config" for kind in kinds}
        kinds = tuple(kind for kind in kinds if limits.get(kind) != 0 and config.get(towers[kind]) is not None)
    return MediaSpec(family, config, {kind: _processor_config(folder, kind) for kind in kinds}) if kinds else None


@contextlib.contextmanager
def advising_text_alone() -> Iterator[None]:
    """Around the loading of what only media need."""
    try:
        yield
    except StartupError as error:
        if "--limit-mm-per-prompt" in str(error):
            raise
        raise StartupError(f"{error} To serve text alone, set --language-model-only.") from None


def _stated(config: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (config or {}).items() if value is not None}


def _processor_config(folder: Path, kind: str) -> Mapping[str, Any]:
    """transformers 5 nests it in the file of the whole processor."""
    whole = read_optional_json(folder / "processor_config.json")
    nested = {IMAGE: ["image_processor"], VIDEO: ["video_processor"], AUDIO: ["feature_extractor", "audio_processor"]}
    found = next(filter(None, map(whole.get, nested[kind])), None)
    if not found and kind == VIDEO:
        found = read_optional_json(folder / "video_preprocessor_config.json")
    settings = _stated(found or read_optional_json(folder / "preprocessor_config.json"))
    settings.pop("mel_filters", None)  # old files list them, though they follow from the rest
    return settings
