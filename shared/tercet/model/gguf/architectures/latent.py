"""Architectures with multi-head latent attention."""

from collections.abc import Sequence

from tercet.model.gguf.architectures.keys import KV_HEADS, Config, Keys
from tercet.model.gguf.architectures.modules import (
    Description,
    Wanted,
    deepseek_feed_forwards,
    linear,
    model,
    norm,
    norms,
    spare,
)
from tercet.model.gguf.architectures.rope import read_rope
from tercet.model.gguf.source import KEYS_UP, VALUES_UP

_GLM_5_2_CONTEXT = 1 << 20


def deepseek_v3(keys: Keys) -> Description:
    """Kimi K2 and GLM-4.7-Flash too. Their files may name no router, but only V3's has a bias."""
    if not keys.has_tensor("exp_probs_b.bias"):
        raise keys.file.error("has no exp_probs_b, so its router is DeepSeek V2's; serve its safetensors checkpoint")
    return model("deepseek_v3", "DeepseekV3", *_layers(keys))


def deepseek_v32(keys: Keys) -> Description:
    return model("deepseek_v32", "DeepseekV32", *_with_indexers(keys, [True] * len(keys.layers)))


def glm_moe_dsa(keys: Keys) -> Description:
    """As in llama.cpp, a file that does not say which layers choose keys is known as GLM-5.2 by its context."""
    reuses = keys.positive("context_length", int) >= _GLM_5_2_CONTEXT
    implied = (not reuses or index < 2 or index % 4 == 2 for index in keys.layers)
    config, layers = _with_indexers(keys, chooses := keys.for_each_layer("attention.indexer.types", implied))
    config["indexer_types"] = ["full" if each else "shared" for each in chooses]
    return model("glm_moe_dsa", "GlmMoeDsa", config, layers)


def _layers(keys: Keys) -> tuple[Config, list[list[Wanted]]]:
    heads, rotary = keys.positive("attention.head_count", int), keys.positive("rope.dimension_count", int)
    config, rank = keys.sizes(kv_heads=heads, head_size=rotary), keys.positive("attention.kv_lora_rank", int)
    # Older converters left kv_b whole, and gave the heads' own sizes under the usual keys.
    suffix = "_mla" if (is_split := "attention.key_length_mla" in keys) else ""
    head, value = (keys.positive(f"attention.{part}_length{suffix}", int) for part in ("key", "value"))
    if (plain := head - rotary) <= 0:
        raise keys.unsupported(f"attention.key_length{suffix}", f"it must be more than the {rotary} values that turn")
    keys.expect(KV_HEADS, 1 if is_split else heads)
    keys.expect("attention.key_length", rank + rotary if is_split else head)
    keys.expect("attention.value_length", rank if is_split else value)
    # The key holds a tenth of mscale_all_dim. None holds mscale, which is the same in every published model.
    mscale = round(10 * (keys.optional("rope.scaling.yarn_log_multiplier", float) or 0), 6)
    rope = read_rope(keys, config, mscale=mscale or 1, mscale_all_dim=mscale)
    rope |= {"mscale_all_dim": mscale} if rope["rope_type"] == "yarn" else {}
    own, feed_forwards = deepseek_feed_forwards(keys, config)
    config |= own | {
        "rope_parameters": rope,
        "q_lora_rank": (query_rank := keys.optional("attention.q_lora_rank", int)),
        "kv_lora_rank": rank,
        "qk_nope_head_dim": plain,
        "qk_rope_head_dim": rotary,
        "v_head_dim": value,
        "attention_bias": (bias := keys.has_tensor("attn_output.bias")),
    }
    size = config["hidden_size"]
    mixer = [
        *norms(config),
        *linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (rank + rotary, size), bias),
        norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", rank),
        *linear("attn_output", "self_attn.o_proj", (size, heads * value), bias),
    ]
    if query_rank:
        mixer += linear("attn_q_a", "self_attn.q_a_proj", (query_rank, size), bias)
        mixer += [norm("attn_q_a_norm", "self_attn.q_a_layernorm", query_rank)]
        mixer += linear("attn_q_b", "self_attn.q_b_proj", (heads * head, query_rank))
    else:
        mixer += linear("attn_q", "self_attn.q_proj", (heads * head, size))
    if is_split:
        mixer += [Wanted("attn_k_b.weight", f"self_attn.{KEYS_UP}", (heads, rank, plain))]
        mixer += [Wanted("attn_v_b.weight", f"self_attn.{VALUES_UP}", (heads, value, rank))]
    else:
        mixer += linear("attn_kv_b", "self_attn.kv_b_proj", (heads * (plain + value), rank))
    return config, [mixer + feed_forward for feed_forward in feed_forwards]


def _with_indexers(keys: Keys, chooses: Sequence[int]) -> tuple[Config, list[list[Wanted]]]:
    config, layers = _layers(keys)
    names = "indexer.head_count", "indexer.key_length", "indexer.top_k", "q_lora_rank"
    heads, head, top_k, query_rank = (keys.positive(f"attention.{name}", int) for name in names)
    indexer = [
        *linear("indexer.attn_q_b", "self_attn.indexer.wq_b", (heads * head, query_rank)),
        *linear("indexer.attn_k", "self_attn.indexer.wk", (head, config["hidden_size"])),
        *linear("indexer.proj", "self_attn.indexer.weights_proj", (heads, config["hidden_size"])),
        norm("indexer.k_norm", "self_attn.indexer.k_norm", head),
        Wanted("indexer.k_norm.bias", "self_attn.indexer.k_norm.bias", (head,)),
    ]
    unused = spare(*(tensor.name for tensor in indexer))
    config |= {"index_n_heads": heads, "index_head_dim": head, "index_topk": top_k}
    return config, [layer + (indexer if own else unused) for layer, own in zip(layers, chooses, strict=True)]
