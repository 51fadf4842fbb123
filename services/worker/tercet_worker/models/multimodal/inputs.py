"""Gives a native decoder the encoders of the wrapper that it came in."""

from collections.abc import Callable

from tercet.model.media import AUDIO, GEMMA4_ROWS, IMAGE, THROUGH_TRANSFORMERS, MediaSpec, advising_text_alone
from tercet_worker.layers.weights import Checkpoint, WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.media import MediaEncoder, MediaInputs
from tercet_worker.models.multimodal import gemma4_vision, pixtral, qwen3_vision, siglip, whisper_encoder
from tercet_worker.models.tensor_names import MEDIA, is_audio_tensor

_Encoder = Callable[[WeightLoader, MediaSpec, int], MediaEncoder]
_NATIVE: dict[tuple[str, str], _Encoder] = {
    ("gemma3", IMAGE): siglip.Gemma3Encoder,
    ("gemma4", IMAGE): gemma4_vision.Gemma4VisionEncoder,
    ("idefics3", IMAGE): siglip.Idefics3Encoder,
    ("mistral3", IMAGE): pixtral.Mistral3Encoder,
    ("qwen2_audio", AUDIO): whisper_encoder.Qwen2AudioEncoder,
    ("qwen3_vl", IMAGE): qwen3_vision.Qwen3VisionEncoder,
}
"""By the family and the tower. Video goes through the one for images."""


def uses_transformers(spec: MediaSpec | None) -> bool:
    return spec is not None and any((spec.family, _tower(kind)) not in _NATIVE for kind in spec.kinds)


def load(decoder: Decoder, spec: MediaSpec, loader: WeightLoader) -> MediaInputs | None:
    """None if the checkpoint was saved without its encoders. Takes or discards all of their tensors."""
    weights, size = loader.weights, decoder.hidden_size
    towers = {_tower(kind) for kind in spec.kinds}
    if isinstance(weights, Checkpoint):
        saved = {name: _tower_of(name, spec) for name in weights.names if name.startswith(f"{MEDIA}.")}
        weights.discard(*(name for name, tower in saved.items() if tower not in towers))
        if not (towers := towers.intersection(saved.values())):
            return None
    whole = WeightLoader(weights, loader.kernels, widened=True).under(MEDIA)  # neither split nor quantized
    with advising_text_alone():
        own = sorted(towers) if decoder.stage.is_first else []
        loaded = {tower: _encoder(spec.family, tower)(whole, spec, size) for tower in own}
    encoders = {kind: loaded[_tower(kind)] for kind in spec.kinds if _tower(kind) in loaded}
    if spec.family == "qwen3_vl":
        return MediaInputs(encoders, size * (1 + len(qwen3_vision.deepstack_layers(spec))), mrope=True)
    if spec.family == "gemma3":
        return MediaInputs(
            encoders, size, whole_kinds=(IMAGE,), max_whole_rows=spec.config.get("mm_tokens_per_image", 256)
        )
    if decoder.config.get("use_bidirectional_attention") == "vision" and IMAGE in towers:
        return MediaInputs(encoders, size, whole_kinds=(IMAGE,), max_whole_rows=GEMMA4_ROWS[-1])
    return MediaInputs(encoders, size)


def _tower(kind: str) -> str:
    return AUDIO if kind == AUDIO else IMAGE


def _tower_of(name: str, spec: MediaSpec) -> str:
    return AUDIO if is_audio_tensor(name) or spec.family == "qwen2_audio" else IMAGE


def _encoder(family: str, tower: str) -> _Encoder:
    if native := _NATIVE.get((family, tower)):
        return native
    from tercet_worker.models.multimodal import through_transformers as others  # importing transformers takes seconds

    return others.TransformersImageEncoder if family == THROUGH_TRANSFORMERS else others.Gemma4AudioEncoder
