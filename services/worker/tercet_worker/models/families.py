"""What sets each native family apart, read from config.json. A missing key means what it means to transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tercet.model import hf_config
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import GateActivation

Config = Mapping[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_VALUE_TYPES: list[tuple[set[type], str, tuple[str, ...]]] = [
    ({int}, "a whole number", (*_SIZES, "head_dim", "max_position_embeddings", "sliding_window", "max_window_layers")),
    ({int, float}, "a number", ("rms_norm_eps", "rope_theta", "query_pre_attn_scalar", "partial_rotary_factor")),
    ({bool}, "true or false", ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")),
    ({dict}, "a JSON object", ("rope_parameters", "rope_scaling")),
]


@dataclass(frozen=True)
class Architecture:
    """The defaults are Llama's."""

    config: Config  # with the family's defaults, for the rotary tables
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    eps: float
    attention_scale: float
    tied_head: bool
    layer_types: tuple[str, ...]
    window: int = 0  # of the sliding layers
    activation: GateActivation = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    fused: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    norm_offset: float = 0.0  # added to every norm's weights
    output_norms: bool = False  # attention and the MLP each have a norm after them too
    embedding_scale: float = 1.0  # other than 1 only with `output_norms`
    body: str = "model."  # starts every tensor's name but the head's
    unused: tuple[str, ...] = ("rotary_emb.inv_freq",)  # endings of tensors' names


def _plain(config: Config) -> Architecture:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    return Architecture(
        config=config,
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        eps=config.get("rms_norm_eps", 1e-6),
        attention_scale=head_size**-0.5,
        tied_head=config.get("tie_word_embeddings", False),
        layer_types=(FULL,) * config["num_hidden_layers"],
    )


def _windowed(config: Config, slides: Callable[[int], bool] = lambda _: True) -> Architecture:
    """`slides` tells of a layer by its index, where the configuration does not list the layers' types."""
    window = config.get("sliding_window") or 0
    implied = [SLIDING if window and slides(index) else FULL for index in range(config["num_hidden_layers"])]
    listed = config.get("layer_types") or []
    return replace(_plain(config), window=window, layer_types=(*listed, *implied[len(listed) :])[: len(implied)])


def _llama(config: Config) -> Architecture:
    bias = config.get("attention_bias", False)
    return replace(_plain(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.get("mlp_bias", False))


def _qwen(config: Config) -> Architecture:
    if not config.get("use_sliding_window"):
        return _plain(config)
    return _windowed(config, lambda index: index >= config["max_window_layers"])


def _qwen2(config: Config) -> Architecture:
    return replace(_qwen(config), qkv_bias=True)


def _qwen3(config: Config) -> Architecture:
    bias = config.get("attention_bias", False)
    return replace(_qwen(config), qkv_bias=bias, output_bias=bias, head_norms=True)


def _phi3(config: Config) -> Architecture:
    return replace(_windowed({**config, "layer_types": None}), fused=True)


def _gemma3_text(config: Config) -> Architecture:
    bias = config.get("attention_bias", False)
    return replace(
        _windowed(config, lambda index: (index + 1) % config["sliding_window_pattern"] != 0),
        attention_scale=config["query_pre_attn_scalar"] ** -0.5,
        activation="gelu_tanh",
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config["hidden_size"] ** 0.5,
    )


def _idefics3(config: Config) -> Architecture:
    """The text model; `siglip` has the rest."""
    if (kind := hf_config.text_type(config)) != "llama":
        raise StartupError(f"Tercet runs {config['model_type']} models whose text model is a llama, not a {kind}.")
    return replace(_llama(config), body="model.text_model.")


@dataclass(frozen=True)
class Family:
    describe: Callable[[Config], Architecture]
    defaults: Config
    activation_key: str = "hidden_act"
    activation: str = "silu"  # by transformers' name
    text_type: str | None = None  # of a wrapper that is served for text alone: the language model that it must hold
    partial_rotary: bool = False  # its attention can turn only a part of each head

    def complete(self, config: Config) -> Config:
        for kinds, wanted, keys in _VALUE_TYPES:
            for key in keys:
                if (value := config.get(key)) is not None and type(value) not in kinds:
                    raise StartupError(f"{key} is {value!r} in the model's configuration; make it {wanted}.")
        return {**self.defaults, **config}


_MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096}
_QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA3_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}

FAMILIES = {
    "llama": Family(_llama, {}),
    "mistral": Family(_windowed, _MISTRAL_DEFAULTS),
    "qwen2": Family(_qwen2, _QWEN_DEFAULTS),
    "qwen3": Family(_qwen3, _QWEN_DEFAULTS | {"head_dim": 128}),
    "phi3": Family(_phi3, {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}, partial_rotary=True),
    "gemma3_text": Family(_gemma3_text, _GEMMA3_DEFAULTS, "hidden_activation", "gelu_pytorch_tanh"),
    "gemma3": Family(_gemma3_text, _GEMMA3_DEFAULTS, "hidden_activation", "gelu_pytorch_tanh", "gemma3_text"),
    "mistral3": Family(_windowed, _MISTRAL_DEFAULTS, text_type="mistral"),
    "llava": Family(_llama, {}, text_type="llama"),
    "idefics3": Family(_idefics3, {}),
    "smolvlm": Family(_idefics3, {}),
}
"""By `model_type`."""
