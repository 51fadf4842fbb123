"""Gemma 3 and Gemma 4."""

from tercet.model.gguf.architectures.keys import FULL, INNER, KV_HEADS, SLIDING, Config, Keys
from tercet.model.gguf.architectures.modules import (
    Description,
    Wanted,
    attention,
    dense_mlp,
    expert_counts,
    experts,
    linear,
    mlp,
    model,
    norm,
    qk_norms,
    router,
    spare,
)
from tercet.model.gguf.architectures.rope import ROPE_FREQS, read_factors, rotary_sizes, share, sliding_rope

_GEMMA3_27B_LAYERS = 62
_STILL = 1e29  # a frequency that is divided by more stands still
_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERTS_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_KEYS, _VALUES = ("attn_k.weight", "attn_k.bias", "attn_k_norm.weight"), ("attn_v.weight", "attn_v.bias")


def gemma3(keys: Keys) -> Description:
    config = rotary_sizes(keys)
    # No key holds the scale. As in llama.cpp, the one model where it is not the head's size is known by its depth.
    is_27b, size = len(keys.layers) == _GEMMA3_27B_LAYERS, config["hidden_size"]
    config |= {
        "sliding_window": keys.window(),
        "layer_types": keys.window_types(6),
        "query_pre_attn_scalar": size // config["num_attention_heads"] if is_27b else config["head_dim"],
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: sliding_rope(keys)},
    }
    layer = [*attention(config), *qk_norms(config, added=1), *dense_mlp(config)]
    layer += [norm(*names, size, added=1) for names in _NORMS.items()]
    return model("gemma3_text", "Gemma3", config, [layer], added=1)


def gemma4(keys: Keys) -> Description:
    kinds, inners = keys.window_types(6), keys.for_each_layer(INNER)
    if kinds[-1] != FULL:
        raise keys.file.error(f"gives its last layer a window in {keys.prefix}attention.sliding_window_pattern")
    num_cached = len(kinds) - (keys.optional("attention.shared_kv_layers", int) or 0)
    wide = inners[-1] != (inner := inners[0])
    if not inner or inners != [inner * (1 + (wide and index >= num_cached)) for index in keys.layers]:
        raise keys.unsupported(INNER, "only layers that share a cache may differ, by being twice as wide")
    full, sliding = (_gemma4_sizes(keys, kinds, kind, inner) for kind in (FULL, SLIDING))
    values = (
        f"blk.{index}.attn_{part}.weight" for index in keys.layers if kinds[index] == FULL for part in ("v", "qkv")
    )
    config: Config = sliding | {
        "layer_types": kinds,
        "sliding_window": keys.positive("attention.sliding_window", int),
        "per_layer_config": {
            index: {key: full[key] for key in ("head_dim", "num_key_value_heads")}
            for index in keys.layers
            if kinds[index] == FULL
        },
        "rope_parameters": {FULL: _proportional_rope(keys, full["head_dim"]), SLIDING: sliding_rope(keys)},
        "num_kv_shared_layers": len(kinds) - num_cached,
        "use_double_wide_mlp": wide,
        "attention_k_eq_v": not any(name in keys.file.tensors for name in values),
        "attention_bias": keys.has_query_bias(),
        "final_logit_softcapping": keys.optional("final_logit_softcapping", float),
    }
    size = config["hidden_size"]
    (routing, routed), (own, inputs, tables) = _gemma4_experts(keys, size), _per_layer_inputs(keys, config)
    rest = [*(norm(*names, size) for names in _NORMS.items()), *routed, *inputs]
    rest += [Wanted("layer_output_scale.weight", "layer_scalar", (1,))]
    layers = []
    for index, kind in enumerate(kinds):
        sizes = full if kind == FULL else sliding
        unread: tuple[str, ...] = _VALUES if kind == FULL and config["attention_k_eq_v"] else ()
        unread = _KEYS + _VALUES if index >= num_cached else unread
        mixer = [
            each
            for each in attention(sizes, bias=config["attention_bias"]) + qk_norms(sizes)
            if each.name not in unread
        ]
        layers.append([*mixer, *spare(*unread), *mlp(size, inners[index]), *rest])
    return model("gemma4_text", "Gemma4", config | routing | own, layers, others=tables)


def _gemma4_sizes(keys: Keys, kinds: list[str], kind: str, inner: int) -> Config:
    """As if every layer were of this kind."""
    suffix, counts = "_swa" if kind == SLIDING else "", zip(keys.for_each_layer(KV_HEADS), kinds, strict=True)
    head_size = keys.positive(f"attention.key_length{suffix}", int)
    keys.expect(f"attention.value_length{suffix}", head_size)
    keys.expect(f"rope.dimension_count{suffix}", head_size)
    kv_heads = keys.common(KV_HEADS, (count for count, own in counts if own == kind))
    return keys.sizes(kv_heads=kv_heads, inner=inner, head_size=head_size)


def _proportional_rope(keys: Keys, head_size: int) -> Config:
    factors = read_factors(keys.file, head_size // 2).get(ROPE_FREQS, [1.0] * (head_size // 2))
    turning = factors.count(1.0)
    if any(factor < _STILL for factor in factors[turning:]):
        raise keys.file.error(f"has factors in {ROPE_FREQS} that Gemma 4 cannot have; convert the model again")
    theta = keys.positive("rope.freq_base", float)
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": share(2 * turning, head_size)}


def _gemma4_experts(keys: Keys, size: int) -> tuple[Config, list[Wanted]]:
    if not keys.has_tensor("ffn_gate_inp.weight"):
        keys.ignore("expert_")
        return {}, []
    inner, counts = (
        keys.positive("expert_feed_forward_length", int),
        expert_counts(keys, "num_experts", "top_k_experts"),
    )
    return counts | {"enable_moe_block": True, "moe_intermediate_size": inner}, [
        *router(keys, "router.proj"),
        Wanted("ffn_gate_inp.scale", "router.scale", (size,)),
        Wanted("ffn_down_exps.scale", "router.per_expert_scale", (counts["num_experts"],)),
        *experts(keys, size, inner, "experts"),
        *(norm(*names, size) for names in _EXPERTS_NORMS.items()),
    ]


def _per_layer_inputs(keys: Keys, config: Config) -> tuple[Config, list[Wanted], list[Wanted]]:
    """Their settings, each layer's tensors, and those outside the layers."""
    width, size = keys.optional("embedding_length_per_layer_input", int) or 0, config["hidden_size"]
    own = {"hidden_size_per_layer_input": width, "vocab_size_per_layer_input": config["vocab_size"]}
    if not (total := width * len(keys.layers)):
        return own, [], []
    in_layers = [
        *linear("inp_gate", "per_layer_input_gate", (width, size)),
        *linear("proj", "per_layer_projection", (size, width)),
        norm("post_norm", "post_per_layer_input_norm", size),
    ]
    outside = [
        *linear("per_layer_token_embd", "embed_tokens_per_layer", (config["vocab_size"], total)),
        *linear("per_layer_model_proj", "per_layer_model_projection", (total, size)),
        norm("per_layer_proj_norm", "per_layer_projection_norm", width),
    ]
    return own, in_layers, outside
