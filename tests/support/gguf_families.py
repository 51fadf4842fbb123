"""What llama.cpp's converter writes for the families that are more than attention and an MLP.

It is made from a saved checkpoint, with the `gguf` package's own table of names.
"""

import re
from collections import defaultdict

import gguf
import torch
from safetensors.torch import load_file

_ARCHITECTURES = {
    **{name: name for name in ("granite", "granitemoe", "smollm3", "lfm2")},
    "ministral3": "mistral3",
    "olmo3": "olmo2",
    "gemma4_text": "gemma4",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "granitemoehybrid": "granitehybrid",
    "nemotron_h": "nemotron_h",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
}
_PERMUTED = "llama", "granite", "smollm3", "mistral3", "nemotron_h"
_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.rope_pattern": "no_rope_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv_kernel",
    "ssm.state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "expert_shared_feed_forward_length": ("shared_intermediate_size shared_expert_intermediate_size"),
}
"""By GGUF's key, config.json's."""
_EXPERTS_KEYS = {
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "moe_latent_size": "moe_latent_size",
}
_RENAMED = {
    r"(model\.)?language_model\.(model\.)?": "model.",
    r"\.dt_bias$": ".dt_proj.bias",
    r"_(bias)$": r".\1",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
}
"""As the converter spells them before it looks them up."""


def describe(folder, config):
    """The metadata and the tensors, without a tokenizer. `config` is transformers' own, of the language model."""
    saved, config = load_file(folder / "model.safetensors"), config.to_dict()
    arch, routed = _ARCHITECTURES[config["model_type"]], any(re.search(r"experts\.|_moe\.", name) for name in saved)
    arch += "_moe" * (routed and arch == "nemotron_h")
    tensors = _tensors(saved, config, arch)
    keys = {
        key: config[name]
        for key, names in (_KEYS | (_EXPERTS_KEYS if routed else {})).items()
        for name in names.split()
        if config.get(name) is not None
    }
    if routed and "routed_scaling_factor" in config:
        keys["expert_weights_norm"] = config["norm_topk_prob"]
    keys["block_count"] = len({name.split(".")[1] for name in tensors if name.startswith("blk.")})
    keys |= _rope_keys(config, arch) | _own_keys(config, arch, keys, tensors)
    general = {"general.architecture": arch, "tokenizer.ggml.model": "no_vocab"}
    return general | {f"{arch}.{key}": value for key, value in keys.items()}, tensors


def _rope_keys(config, arch):
    ropes = config.get("rope_parameters") or {"rope_type": "default"}
    rope = ropes.get("full_attention", ropes)
    keys = {"rope.freq_base": rope.get("rope_theta")}
    keys["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
    if rope.get("partial_rotary_factor", 1) < 1:
        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        keys["rope.dimension_count"] = int(head_size * rope["partial_rotary_factor"])
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim", 0) * (1 if arch == "mistral3" else 0.1)
    return keys | {"attention.temperature_scale": rope.get("llama_4_scaling_beta")}


def _own_keys(config, arch, keys, tensors):
    kinds, own = config.get("layer_types") or config.get("layers_block_type") or [], {}
    if arch in ("olmo2", "gemma4"):
        own["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if "ssm.conv_kernel" in keys:
        own["ssm.inner_size"] = next(each for name, each in tensors.items() if "ssm_out.weight" in name).shape[1]
    if arch.startswith(("qwen35", "qwen3next")):
        own["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    if arch.startswith(("lfm2", "granitehybrid", "nemotron_h")):
        own["attention.head_count_kv"] = [config["num_key_value_heads"] * (kind == "full_attention") for kind in kinds]
        own["rope.scaling.finetuned"] = False
    if arch == "lfm2":
        own["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    if arch.startswith("nemotron_h"):
        own["expert_shared_feed_forward_length"] = config["moe_shared_expert_intermediate_size"] * ("moe" in arch)
        inner = keys.get("expert_feed_forward_length", config["intermediate_size"])
        own["feed_forward_length"] = [inner * (kind in ("mlp", "moe")) for kind in kinds]
    if rank := config.get("kv_lora_rank"):
        rotary = own["rope.dimension_count"] = config["qk_rope_head_dim"]
        own |= {"attention.head_count_kv": 1, "attention.key_length": rank + rotary, "attention.value_length": rank}
        own["attention.key_length_mla"] = config["qk_nope_head_dim"] + rotary
        own["attention.value_length_mla"] = config["v_head_dim"]
        own["leading_dense_block_count"] = sum(name.endswith("ffn_up.weight") for name in tensors)
    if arch == "glm-dsa":
        own["attention.indexer.types"] = [kind == "full" for kind in config["indexer_types"]]
    return own | (_gemma4_keys(config, tensors) if arch == "gemma4" else {})


def _gemma4_keys(config, tensors):
    """It also adds the tensor that stops the slowest waves."""
    layers = [config | config["per_layer_config"].get(str(n), {}) for n in range(config["num_hidden_layers"])]
    keys = {"attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers]}
    keys["feed_forward_length"] = [len(tensors[f"blk.{n}.ffn_up.weight"]) for n in range(len(layers))]
    for suffix, size in {"": layers[-1]["head_dim"], "_swa": config["head_dim"]}.items():
        keys |= {
            key + suffix: size for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
        }
    waves = layers[-1]["head_dim"] // 2
    turning = int(waves * config["rope_parameters"]["full_attention"]["partial_rotary_factor"])
    tensors["rope_freqs.weight"] = torch.tensor([1.0] * turning + [1e30] * (waves - turning))
    return keys


def _tensors(saved, config, arch):
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known.get(arch, gguf.MODEL_ARCH.GLM_DSA), 8)
    stacks, tensors = defaultdict(dict), {}
    for name, tensor in saved.items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if expert := re.fullmatch(r"\w+\.layers\.(\d+)\..*experts\.(\d+)\.(\w+)\.weight", name):
            part = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(expert[3], expert[3])
            stacks[f"blk.{expert[1]}.ffn_{part.removesuffix('_proj')}_exps.weight"][int(expert[2])] = tensor
        else:
            for part, values in _changed(name, tensor, config, arch).items():
                tensors[names.get_name(part, (".weight", ".bias")) or part] = values
    return tensors | {name: torch.stack([stack[n] for n in sorted(stack)]) for name, stack in stacks.items()}


def _changed(name, tensor, config, arch):
    """The tensors that one becomes, by transformers' names or GGUF's."""
    block, end = "blk.{}.".format(*re.findall(r"layers\.(\d+)", name) or "?"), name.rpartition(".")[2]
    if arch.startswith("qwen35") and "linear_attn" in name and "norm" not in name:
        tensor = _values_in_turn(name, tensor, config)
    if arch.startswith(_PERMUTED) and re.search(r"\.[qk]_proj\.", name):
        heads = config["num_attention_heads" if ".q_" in name else "num_key_value_heads"]
        tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if arch.startswith(("qwen35", "qwen3next")) and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if name.endswith(("A_log", ".D")):
        tensor = -tensor.exp() if name.endswith("A_log") else tensor
        return {name: tensor if arch.startswith("qwen") else tensor[:, None]}
    if name.endswith("dt_proj.bias"):
        return {f"{block}ssm_dt.bias": tensor}
    if name.endswith(("mamba.norm.weight", "mixer.norm.weight")):
        return {name: tensor.view(config.get("n_groups") or config["mamba_n_groups"], -1)}
    if name.endswith("in_proj_qkvz.weight"):
        heads, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
        q, k, rest = tensor.unflatten(0, (heads, -1)).tensor_split([size, 2 * size], 1)
        *qkv, z = (part.flatten(0, 1) for part in (q, k, *rest.chunk(2, 1)))
        return {f"{block}attn_qkv.weight": torch.cat(qkv), f"{block}attn_gate.weight": z}
    if name.endswith("kv_b_proj.weight"):
        keys, values = tensor.unflatten(0, (config["num_attention_heads"], -1)).tensor_split(
            [config["qk_nope_head_dim"]], 1
        )
        return {f"{block}attn_k_b.weight": keys.mT, f"{block}attn_v_b.weight": values}
    if arch == "gpt-oss" and ".experts." in name:
        tensor = tensor.mT if end == "weight" else tensor
        parts = {"gate": tensor[:, ::2], "up": tensor[:, 1::2]} if "gate_up" in name else {"down": tensor}
        return {f"{block}ffn_{part}_exps.{end}": values for part, values in parts.items()}
    if "put_linear" in name:
        suffix = "_exps" if tensor.ndim == 3 else "_shexp" if config["num_local_experts"] else ""
        parts = zip(("gate", "up"), tensor.chunk(2, -2), strict=True) if "input_" in name else [("down", tensor)]
        return {f"{block}ffn_{part}{suffix}.weight": values for part, values in parts}
    if name.endswith("scale"):
        return {block + ("ffn_down_exps.scale" if "per_expert" in name else "ffn_gate_inp.scale"): tensor}
    return {name: tensor.squeeze(1) if "conv" in name and tensor.ndim == 3 else tensor}


def _values_in_turn(name, tensor, config):
    """The first value head of every key head, then the second of every one."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    first = 2 * key_heads * config["linear_key_head_dim"] * bool(re.search("_qkv|conv1d", name))
    rest, values = (tensor.T if "out_proj" in name else tensor).tensor_split([first])
    values = values.unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)
    return values.T if "out_proj" in name else torch.cat([rest, values])
