"""A tiny random checkpoint of each native family, saved by transformers.

`FAMILIES[name](folder, **config_changes)` saves one and returns the model to compare with, in float32.
"""

from functools import partial

from tests.support import families_hybrid, families_latent, families_moe
from tests.support.tiny import GRANITE, WINDOW, rope, save, text_config, text_model
from tests.support.tiny import VOCAB_SIZE as VOCAB_SIZE

GEMMA3 = {
    "hidden_size": 192,
    "head_dim": 64,
    "num_hidden_layers": 3,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 48,
    "rms_norm_eps": 1e-3,  # large enough to show if it is not scaled with the stream
    "rope_parameters": {
        "full_attention": rope("linear", factor=8.0),
        "sliding_attention": rope("default", rope_theta=100.0),
    },
}


def _gemma3_with_vision(folder, **settings):
    from transformers import Gemma3Config

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
    text = text_config("gemma3_text", **GEMMA3 | settings)
    return save(Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4), folder)


GEMMA4 = {
    "hidden_size": 128,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 2.0,
    "rms_norm_eps": 1e-3,
    "initializer_range": 0.04,
}
GEMMA4_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
GEMMA4_LARGE = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}


def _gemma4_with_media(folder, **settings):
    from transformers import Gemma4Config

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}
    audio = sizes | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 16}
    text = text_config("gemma4_text", **GEMMA4 | GEMMA4_LARGE | {"pad_token_id": 0} | settings)
    return save(Gemma4Config(text_config=text, vision_config=vision, audio_config=audio), folder)


_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
_YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
_MINISTRAL3 = rope("yarn", factor=32.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=0.5)
_MINISTRAL3 |= {"llama_4_scaling_beta": 0.3}
_OLMO3 = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"full_attention": _YARN, "sliding_attention": rope("default")},
    "attention_bias": True,
}
_LONGROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1 + index / 20 for index in range(24)],
    long_factor=[1 + index / 2 for index in range(24)],
)

FAMILIES = {
    "llama": partial(text_model, "llama", rope_parameters=_LLAMA3, tie_word_embeddings=True),
    "llama_yarn": partial(text_model, "llama", rope_parameters=_YARN, attention_bias=True, mlp_bias=True),
    "mistral": partial(text_model, "mistral", sliding_window=WINDOW),
    "qwen2": partial(text_model, "qwen2", **_QWEN_WINDOW),
    "qwen3": partial(text_model, "qwen3", hidden_size=128, head_dim=64, **_QWEN_WINDOW),
    # transformers takes the long factors, as Tercet does, only for sequences of more than 8 tokens.
    "phi3": partial(
        text_model, "phi3", sliding_window=WINDOW, rope_parameters=_LONGROPE, original_max_position_embeddings=8
    ),
    "gemma3_text": partial(text_model, "gemma3_text", **GEMMA3),
    "gemma3": _gemma3_with_vision,
    "granite": partial(text_model, "granite", **GRANITE, attention_bias=True, mlp_bias=True),
    "ministral3": partial(text_model, "ministral3", head_dim=32, rope_parameters=_MINISTRAL3),
    "smollm3": partial(
        text_model, "smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=WINDOW, mlp_bias=True
    ),
    "olmo3": partial(text_model, "olmo3", **_OLMO3),
    "gemma4_text": partial(text_model, "gemma4_text", **GEMMA4 | GEMMA4_SMALL),
    "gemma4": _gemma4_with_media,
}
FAMILIES |= families_moe.FAMILIES | families_hybrid.FAMILIES | families_latent.FAMILIES
