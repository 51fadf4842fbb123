"""The tensors of the modules that many architectures have."""

from collections.abc import Sequence
from typing import NamedTuple

from tercet.model.gguf.architectures.keys import Config, Keys
from tercet.model.gguf.source import EACH_EXPERT, Changes, Order, Run

GATED = "gate", "up", "down"
SIGMOID = 2  # as an expert_gating_func


class Wanted(NamedTuple):
    """A tensor that a file must have. In a layer, both names are without its prefix."""

    name: str
    hf_name: str | None  # None if the file may have it, and the model has no use for it
    shape: tuple[int, ...] = ()  # before any of its rows are chosen
    changes: Changes = Changes()


class Description(NamedTuple):
    config: Config
    layers: Sequence[Sequence[Wanted]]
    others: Sequence[Wanted]


def model(
    model_type: str,
    class_name: str,
    config: Config,
    layers: Sequence[Sequence[Wanted]],
    *,
    embedding: str = "embed_tokens",
    final_norm: tuple[str, str] = ("output_norm", "norm"),
    added: float = 0,
    others: Sequence[Wanted] = (),
) -> Description:
    """A single entry of `layers` stands for them all. Outside them, transformers' names here lack `model.`."""
    table = config["vocab_size"], config["hidden_size"]
    body = [*linear("token_embd", embedding, table), norm(*final_norm, table[1], added), *others]
    body = [each._replace(hf_name=f"model.{each.hf_name}") for each in body]
    head = [] if config["tie_word_embeddings"] else linear("output", "lm_head", table)
    config = config | {"model_type": model_type, "architectures": [f"{class_name}ForCausalLM"]}
    return Description(config, [*layers] * (config["num_hidden_layers"] // len(layers)), body + head)


def linear(name: str, hf_name: str, shape: tuple[int, ...], bias: bool = False, rows: Order = ()) -> list[Wanted]:
    shapes = {"weight": shape, "bias": shape[:-1]} if bias else {"weight": shape}
    return [Wanted(f"{name}.{part}", f"{hf_name}.{part}", own, Changes(rows)) for part, own in shapes.items()]


def norm(name: str, hf_name: str, size: int, added: float = 0) -> Wanted:
    return Wanted(f"{name}.weight", f"{hf_name}.weight", (size,), Changes(added=added))


def norms(config: Config, second: str = "ffn_norm", added: float = 0) -> list[Wanted]:
    """Before the mixer, and before the feed-forward."""
    names = {"attn_norm": "input_layernorm", second: "post_attention_layernorm"}
    return [norm(*pair, config["hidden_size"], added) for pair in names.items()]


def spare(*names: str) -> list[Wanted]:
    return [Wanted(name, None) for name in names]


def attention(
    config: Config,
    *,
    bias: bool = False,
    output_bias: bool | None = None,  # by default, as the others
    permuted: bool = False,  # in the queries' and keys' heads, the two halves that turn together alternate
    gated: bool = False,
    module: str = "self_attn",
    output: str = "o_proj",
) -> list[Wanted]:
    size, heads, kv_heads, head = _attention_sizes(config)
    tensors = []
    for part, count in {"q": heads * (1 + gated), "k": kv_heads, "v": kv_heads}.items():
        rows = (Run(0, (count, 2, head // 2), (head, 1, 2)),) if permuted and part != "v" else ()
        tensors += linear(f"attn_{part}", f"{module}.{part}_proj", (count * head, size), bias, rows)
    output_bias = bias if output_bias is None else output_bias
    return tensors + linear("attn_output", f"{module}.{output}", (size, heads * head), output_bias)


def qk_norms(config: Config, *, joint: bool = False, added: float = 0, name: str = "norm") -> list[Wanted]:
    """A `joint` norm is over all the heads together."""
    _, heads, kv_heads, head = _attention_sizes(config)
    sizes = {"q": heads * head, "k": kv_heads * head} if joint else dict.fromkeys("qk", head)
    return [norm(f"attn_{part}_norm", f"self_attn.{part}_{name}", size, added) for part, size in sizes.items()]


def _attention_sizes(config: Config) -> list[int]:
    return [config[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")]


def mlp(
    size: int, inner: int, module: str = "mlp", *, suffix: str = "", bias: bool = False, parts: Sequence[str] = GATED
) -> list[Wanted]:
    shapes = {part: (size, inner) if part == "down" else (inner, size) for part in parts}
    return [
        tensor
        for part, shape in shapes.items()
        for tensor in linear(f"ffn_{part}{suffix}", f"{module}.{part}_proj", shape, bias)
    ]


def dense_mlp(config: Config, bias: bool = False) -> list[Wanted]:
    return mlp(config["hidden_size"], config["intermediate_size"], bias=bias)


def experts(
    keys: Keys, size: int, inner: int, module: str = "mlp.experts", *, bias: bool = False, parts: Sequence[str] = GATED
) -> list[Wanted]:
    """A file stacks them. Each is read as modules of its own, so that only one is in memory at a time."""
    count, shapes = keys.positive("expert_count", int), dict.fromkeys(parts, (inner, size))
    if parts == GATED and keys.has_tensor("ffn_gate_up_exps.weight"):
        shapes = {"gate_up": (2 * inner, size)}
    return [
        tensor
        for part, shape in (shapes | {"down": (size, inner)}).items()
        for tensor in linear(f"ffn_{part}_exps", f"{module}.{EACH_EXPERT}.{part}_proj", (count, *shape), bias)
    ]


def router(keys: Keys, module: str = "mlp.gate", *, bias: bool = False, choice_bias: str = "") -> list[Wanted]:
    """`choice_bias` names the module that has one."""
    shape = keys.positive("expert_count", int), keys.positive("embedding_length", int)
    chosen = [Wanted("exp_probs_b.bias", f"{choice_bias}.e_score_correction_bias", shape[:1])] if choice_bias else []
    return linear("ffn_gate_inp", module, shape, bias) + chosen


def expert_counts(keys: Keys, total: str = "num_local_experts", used: str = "num_experts_per_tok") -> Config:
    """Under these names."""
    if (chosen := keys.positive("expert_used_count", int)) > (count := keys.positive("expert_count", int)):
        raise keys.unsupported("expert_used_count", f"it has only {count} experts")
    return {total: count, used: chosen}


def grouped_sigmoid_routing(keys: Keys) -> Config:
    """DeepSeek V3's, which others took up."""
    keys.expect("expert_gating_func", SIGMOID)
    return expert_counts(keys, "n_routed_experts") | {
        "moe_intermediate_size": keys.positive("expert_feed_forward_length", int),
        "n_shared_experts": keys.optional("expert_shared_count", int) or 0,
        "n_group": keys.optional("expert_group_count", int) or 1,
        "topk_group": keys.optional("expert_group_used_count", int) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.optional("expert_weights_scale", float) or 1.0,
    }


def deepseek_feed_forwards(keys: Keys, config: Config) -> tuple[Config, list[list[Wanted]]]:
    """A few dense layers, and then routed experts beside shared ones. Their settings, and each layer's tensors."""
    first = keys.optional("leading_dense_block_count", int) or 0
    own = grouped_sigmoid_routing(keys) | {"first_k_dense_replace": first, "num_nextn_predict_layers": 0}
    size, inner = config["hidden_size"], own["moe_intermediate_size"]
    sparse = [*router(keys, choice_bias="mlp.gate"), *experts(keys, size, inner)]
    if shared := own["n_shared_experts"]:
        sparse += mlp(size, shared * inner, "mlp.shared_experts", suffix="_shexp")
    return own, [dense_mlp(config) if index < first else sparse for index in keys.layers]
