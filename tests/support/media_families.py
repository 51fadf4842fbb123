"""A tiny random checkpoint of each family that takes media, with a tokenizer, a chat template and processors' files.

`FAMILIES[name](folder)` saves one and returns the model to compare with, in float32.
"""

import json
from functools import partial

import torch

from tests.support import families, families_hybrid
from tests.support.tiny import WINDOW, rope, save, text_config

_SPECIAL = ["<pad>", "<s>", "</s>", "<|turn|>"]
_TOWER = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"initializer_range": 0.1}
_STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_CONTEXT = {"max_position_embeddings": 2048}


def _save_tokenizer(folder, markers, tokens, roles=None):
    """One token for each byte, and one for two line breaks, which an image's own may join. `markers` are what the
    template writes for each kind of part. Returns the ids of `tokens`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*_SPECIAL, *tokens, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    backend.add_special_tokens([*_SPECIAL, *tokens])
    own = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": roles or {}}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **own)
    tokenizer.chat_template = (
        "{% for message in messages %}<|turn|>{{ message.role + '\n' }}{% for part in message.content %}"
        f"{{{{ part.text if part.type == 'text' else {json.dumps(markers)}[part.type] }}}}"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|turn|>{{ 'assistant\n' }}{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return [pieces.index(token) for token in tokens]


def _save(folder, model_type, processors, auto_class="AutoModelForImageTextToText", **settings):
    from transformers import AutoConfig

    (folder / "processor_config.json").write_text(json.dumps(processors))
    return save(AutoConfig.for_model(model_type, **settings), folder, auto_class)


def _qwen(model_type, folder, **text):
    names = "image", "video", "vision_start", "vision_end"
    markers = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in names[:2]}
    ids = _save_tokenizer(folder, markers, ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    vision = {"depth": 3, "hidden_size": 48, "intermediate_size": 40, "num_heads": 2, "initializer_range": 0.1}
    vision |= {"patch_size": 4, "num_position_embeddings": 25, "out_hidden_size": 128}
    vision |= {"deepstack_visual_indexes": [0, 2]} if model_type.startswith("qwen3_vl") else {}
    common = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
    images = {"image_processor_type": "Qwen2VLImageProcessor", "size": {"shortest_edge": 256, "longest_edge": 4000}}
    videos = {"video_processor_type": "Qwen3VLVideoProcessor", "size": {"shortest_edge": 256, "longest_edge": 9000}}
    processors = {"image_processor": images | common | _STATISTICS, "video_processor": videos | common}
    text = text_config(f"{model_type}_text", **_CONTEXT | {"hidden_size": 128} | text)
    tokens = {f"{name}_token_id": own for name, own in zip(names, ids, strict=True)}
    processors["processor_class"] = "Qwen3VLProcessor"
    return _save(folder, model_type, processors, text_config=text, vision_config=vision, **tokens)


def _gemma3(folder):
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    ids = _save_tokenizer(folder, {"image": roles["boi_token"]}, [*roles.values()], roles)
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}} | _STATISTICS
    return _save(
        *(folder, "gemma3", {"processor_class": "Gemma3Processor", "image_processor": images, "image_seq_length": 36}),
        text_config=text_config("gemma3_text", **families.GEMMA3 | _CONTEXT),
        vision_config=_TOWER | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=36,  # more than the window
        **{f"{role}_index": own for role, own in zip(roles, ids, strict=True)},
    )


def _gemma4(folder, text, **vision):
    roles = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>"}
    roles |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "video_token": "<|video|>"}
    ids = _save_tokenizer(folder, {"image": "<|image|>", "audio": "<|audio|>"}, [*roles.values()], roles)
    processors = {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": 16},
    }
    vision |= _TOWER | {"num_key_value_heads": 1, "head_dim": 24, "patch_size": 2, "position_embedding_size": 256}
    audio = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}
    model = _save(
        *(folder, "gemma4", processors),
        text_config=text_config("gemma4_text", **families.GEMMA4 | _CONTEXT | text | {"pad_token_id": 0}),
        vision_config=vision,
        audio_config=audio | {"subsampling_conv_channels": [16, 4], "output_proj_dims": 24},
        **{role + ("_index" if role == "eoa_token" else "_id"): own for role, own in zip(roles, ids, strict=True)},
    )
    for name, tensor in model.state_dict().items():  # these too start as constants
        if name.endswith(("put_min", "put_max")):
            tensor.fill_((1.5 + torch.rand(())) * (-1 if name.endswith("min") else 1))
        elif name.endswith("position_embedding_table"):
            tensor.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


def _mistral3(folder):
    image, *_ = _save_tokenizer(folder, {"image": "[IMG]"}, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    images = {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 64}}
    processors = {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2}
    return _save(
        *(folder, "mistral3", processors | {"image_processor": images}),
        text_config=text_config("mistral", **_CONTEXT, sliding_window=None, rms_norm_eps=0.1),
        vision_config=_TOWER | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "hidden_act": "silu"},
        image_token_index=image,
    )


def _qwen2_audio(folder):
    markers = {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"}
    token, *_ = _save_tokenizer(folder, markers, ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 20, "chunk_length": 4}
    audio = {"num_mel_bins": 20, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 40}
    return _save(
        *(folder, "qwen2_audio", {"processor_class": "Qwen2AudioProcessor", "feature_extractor": features}),
        auto_class="AutoModelForSeq2SeqLM",
        text_config=text_config("qwen2", **_CONTEXT),
        audio_config=audio | {"d_model": 48, "max_source_positions": 200, "initializer_range": 0.1},
        audio_token_index=token,
    )


def _llava(model_type, text_type, folder, images, **settings):
    [token] = _save_tokenizer(folder, {"image": "<image>"}, ["<image>"])
    images = images | {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    processor = "LlavaNextProcessor" if model_type == "llava_next" else "LlavaProcessor"
    own = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return _save(
        *(folder, model_type, {"processor_class": processor, "image_processor": images} | own),
        text_config=text_config(text_type, **_CONTEXT),
        vision_config=_TOWER | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4},
        image_token_index=token,
        **settings,
    )


_MROPE = rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True)
_QWEN3 = {"num_hidden_layers": 3, "head_dim": 32, "rope_parameters": _MROPE}
_CLIP, _GRIDS = {"image_processor_type": "CLIPImageProcessor"}, {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
FAMILIES = {
    "qwen3_vl": partial(_qwen, "qwen3_vl", **_QWEN3),
    "qwen3_vl_moe": partial(
        _qwen, "qwen3_vl_moe", **_QWEN3, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    ),
    "qwen3_5": partial(_qwen, "qwen3_5", **families_hybrid.DELTA_NET, rope_parameters=families_hybrid.MROPE),
    "gemma3": _gemma3,
    "gemma4": partial(_gemma4, text=families.GEMMA4_SMALL, use_clipped_linears=True),
    "gemma4_large": partial(
        _gemma4, text=families.GEMMA4_LARGE | {"enable_moe_block": False, "sliding_window": WINDOW}, standardize=True
    ),
    "mistral3": _mistral3,
    "qwen2_audio": _qwen2_audio,
    "llava": partial(_llava, "llava", "llama", images=_CLIP),
    "vipllava": partial(_llava, "vipllava", "qwen2", images=_CLIP, vision_feature_layers=[-2, -1]),
    "llava_next": partial(
        _llava, "llava_next", "mistral", images={"image_processor_type": "LlavaNextImageProcessor"} | _GRIDS, **_GRIDS
    ),
}


def add_decision_labels(folder):
    """Each must be one token."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(path)


def save_whisper(folder):
    """With no tokenizer. A window has 50 rows, and heads are of the published size."""
    from transformers import WhisperConfig

    sizes = {"d_model": 128, "vocab_size": 301, "max_source_positions": 50, "max_target_positions": 64}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 96}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = WhisperConfig(**sizes, **tokens, num_mel_bins=16, init_std=0.08)
    return save(config, folder, "AutoModelForSpeechSeq2Seq")
