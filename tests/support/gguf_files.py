"""GGUF files, written by the `gguf` package with what llama.cpp's converter would put in them."""

import json
import math
import re
import subprocess

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
_INTERLEAVED = ("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias")


def stored_type(name, values, kind):
    """llama.cpp leaves vectors, routers and convolutions in F32."""
    plain = values.ndim == 1 or re.search(r"norm|gate_inp|conv1d|conv\.conv|\.bias|ssm_[ad]$", name)
    fits = values.shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0] == 0
    return GGMLQuantizationType[kind if fits and not plain else "F32"]


def write(path, metadata, tensors=None, kind="F32", **options):
    """Matrices are stored as `kind`, and a value of None is left out. Returns the path of the first part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            unsigned = type(value) is int and value >= 0
            writer.add_key_value(key, value, GGUFValueType.UINT32 if unsigned else GGUFValueType.get_type(value))
    for name, values in (tensors or {}).items():
        if values is not None:
            stored = stored_type(name, values, kind)
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values, np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def quantize(path, kind):
    """By llama.cpp, which mixes types as published files do."""
    target = path.with_name(f"{path.stem}-{kind}.gguf")
    subprocess.run(["llama-quantize", path, target, kind, "1"], check=True, capture_output=True)
    return target


def _architecture(model):
    return ARCHITECTURES.get(model.config.model_type, model.config.model_type)


def _parameters(model):
    """By their names in GGUF. A tied head is not among them."""
    [arch] = (arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == _architecture(model))
    names = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers)
    return {names.get_name(name, (".weight", ".bias")): value for name, value in model.named_parameters()}


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _row_order(model, name, rows):
    """Which of the checkpoint's rows each of the file's is."""
    order = torch.arange(rows)
    if _architecture(model) == "llama" and name.endswith(_INTERLEAVED):
        return order.view(-1, 2, _head_size(model.config) // 2).mT.flatten()
    return order


def _added(model, name):
    return float(_architecture(model) == "gemma3" and name.endswith("norm.weight"))


def describe(model):
    """The metadata and the tensors for a model of transformers, without a tokenizer."""
    config, arch, head_size = model.config, _architecture(model), _head_size(model.config)
    tensors = {
        name: value[_row_order(model, name, len(value))] + _added(model, name)
        for name, value in _parameters(model).items()
    }
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
    }
    original = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = original
    elif rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq
    elif rope["rope_type"] == "longrope":
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(keys["context_length"] / original, original))
        tensors |= {f"rope_factors_{end}.weight": torch.tensor(rope[f"{end}_factor"]) for end in ("long", "short")}
    if arch == "gemma3":
        keys["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    general = {"general.architecture": arch, "tokenizer.ggml.model": "no_vocab"}
    return general | {f"{arch}.{key}": value for key, value in keys.items()}, tensors


def load_dequantized(model, path):
    """Gives a model of transformers the values that the `gguf` package reads from the file. Returns their types."""
    parameters, types = _parameters(model), set()
    for tensor in gguf.GGUFReader(path).tensors:
        if (parameter := parameters.get(tensor.name)) is not None:
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            parameter.data[_row_order(model, tensor.name, len(values))] = values - _added(model, tensor.name)
            types.add(tensor.tensor_type.name)
    return types


def tokenizer_keys(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def describe_smollm_tokenizer(folder):
    saved, config = (json.loads((folder / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json"))
    vocab, added = saved["model"]["vocab"], {token["content"] for token in saved["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)
    return {"tokenizer.chat_template": config["chat_template"]} | tokenizer_keys(
        model="gpt2",
        pre="smollm",
        tokens=tokens,
        token_type=[int(TokenType.CONTROL if token in added else TokenType.NORMAL) for token in tokens],
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in saved["model"]["merges"]],
        bos_token_id=vocab[config["bos_token"]],
        eos_token_id=vocab[config["eos_token"]],
    )


def describe_sentencepiece(processor, user_defined=()):
    def kind(index):
        tests = {"UNKNOWN": processor.is_unknown, "CONTROL": processor.is_control, "BYTE": processor.is_byte}
        otherwise = "USER_DEFINED" if processor.id_to_piece(index) in user_defined else "NORMAL"
        return int(TokenType[next((name for name, test in tests.items() if test(index)), otherwise)])

    ids = range(processor.vocab_size())
    tokens, scores = list(map(processor.id_to_piece, ids)), list(map(processor.get_score, ids))
    return tokenizer_keys(model="llama", pre="default", tokens=tokens, scores=scores, token_type=list(map(kind, ids)))


def tiny():
    """The metadata and tensors of a whole one-layer Llama, for tests that run no model."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 3]
    sizes = {"context_length": 64, "embedding_length": 32, "feed_forward_length": 32, "block_count": 1}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "llama", "tokenizer.chat_template": "{{ messages[0].content }}"}
    metadata |= {f"llama.{key}": value for key, value in sizes.items()}
    metadata |= tokenizer_keys(model="llama", tokens=pieces, token_type=list(map(int, types)))
    shapes = {"token_embd": (len(pieces), 32), "output_norm": 32, "blk.0.attn_norm": 32, "blk.0.ffn_norm": 32}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes |= {f"blk.0.{name}": (32, 32) for name in matrices}
    rng = np.random.default_rng(0)
    return metadata, {f"{name}.weight": rng.normal(size=shape) for name, shape in shapes.items()}
