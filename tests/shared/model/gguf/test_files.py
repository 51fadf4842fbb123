"""What a GGUF file's name and header mean, and what is said when they are wrong."""

import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from tercet.model import checkpoint
from tercet.model.fetch import fetch_folder, fetch_model, fetch_weights
from tercet.model.gguf import file_names, source
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings, WorkerSettings
from tercet_render import defaults
from tests.support.gguf_files import tiny, tokenizer_keys, write

BOTH = "model", "tokenizer"


def saved(path, metadata=None, tensors=None, kind="Q8_0", **options):
    own_metadata, own_tensors = tiny()
    return write(path, own_metadata | (metadata or {}), own_tensors | (tensors or {}), kind, **options)


def refusal(model):
    with pytest.raises(StartupError) as caught:
        fetch_folder(str(model), parts=BOTH)
    return str(caught.value)


def config_of(path):
    return checkpoint.read_config(fetch_folder(str(path)), {})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "falcon"),
        ("general.type", "adapter"),
        ("llama.expert_used_count", 2),
        ("llama.pooling_type", 3),
        ("llama.attention.causal", False),
        ("llama.attention.scale", 0.5),
        ("llama.attention.head_count_kv", [2]),
        ("llama.attention.head_count_kv", 3),
        ("llama.attention.value_length", 8),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.type", "ntk"),
        ("llama.rope.scaling.yarn_log_multiplier", 0.1),
        ("llama.rope.freq_base", float("nan")),
        ("llama.block_count", 2**31),
        ("llama.block_count", 0),
        ("llama.context_length", "long"),
        ("llama.embedding_length", None),
        ("llama.not_invented_yet", 1),
        ("prism.hadamard.version", 1),
        ("tokenizer.ggml.model", "t5"),
        ("tokenizer.ggml.remove_extra_whitespaces", True),
        ("tokenizer.ggml.token_type", [1, 1]),
    ],
)
def test_a_key_that_would_change_the_answer_is_refused_by_name(tmp_path, key, value):
    assert key in refusal(saved(tmp_path / "m.gguf", {key: value}))


def test_keys_that_change_nothing_are_passed_over(tmp_path):
    harmless = {"llama.expert_count": 0, "llama.pooling_type": 0, "llama.attention.causal": True, "someone.notes": "hi"}
    assert config_of(saved(tmp_path / "a.gguf", harmless)) == config_of(saved(tmp_path / "b.gguf"))


@pytest.mark.parametrize(
    ("tensors", "said"),
    [
        ({"blk.0.ffn_up.weight": None}, "lacks the tensor blk.0.ffn_up.weight"),
        ({"blk.0.ffn_up.weight": np.ones((64, 32))}, r"blk.0.ffn_up.weight as \[64, 32\], but .* \[32, 32\]"),
        ({"blk.0.attn_q.scale": np.ones(1)}, "blk.0.attn_q.scale"),
        ({"rope_freqs.weight": np.ones(7)}, r"rope_freqs.weight as F32 \[7\]"),
        ({"rope_freqs.weight": np.zeros(8)}, "rope_freqs.weight that is no positive number"),
        ({"rope_factors_long.weight": np.ones(8)}, "rope_factors_long.weight, which make no set"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, tensors, said):
    assert re.search(said, refusal(saved(tmp_path / "m.gguf", tensors=tensors)))


def relabelled(content, name, number):
    at = content.index(name) + len(name) + 4 + 2 * 8
    return content[:at] + struct.pack("<I", number) + content[at + 4 :]


def with_count(content, at):
    return content[:at] + struct.pack("<Q", 2**62) + content[at + 8 :]


DAMAGES = {
    "is empty": lambda content: b"",
    "Git LFS pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 1\n",
    "is a web page": lambda content: b"<!doctype html>",
    "is not a GGUF file": lambda content: content[8:],
    "version 9": lambda content: content[:4] + b"\x09" + content[5:],
    "cut off in its header, at 'tokenizer.ggml.tokens'": lambda content: content[: content.index(b"<0x40>")],
    "cut off in 'blk.0.ffn_down.weight'": lambda content: content[:-1],
    f"claims {2**62} tensors": lambda content: with_count(content, 8),
    f"claims {2**62} keys": lambda content: with_count(content, 16),
    f"tokens' .it claims {2**62} items": lambda content: with_count(content, content.index(b"ggml.tokens") + 19),
    "tokens' .its header would be over": lambda content: with_count(content, content.index(b"<unk>") - 8),
    "'blk.0.attn_k.weight' 1088 bytes, but Q4_0": lambda content: relabelled(content, b"blk.0.attn_k.weight", 2),
    "'blk.0.ffn_down.weight' 1088 bytes, but Q5_0": lambda content: relabelled(content, b"blk.0.ffn_down.weight", 6),
    "'blk.0.attn_k.weight' as Q4_K, whose blocks": lambda content: relabelled(content, b"blk.0.attn_k.weight", 12),
    "'blk.0.attn_k.weight' as IQ2_XS, which is not": lambda content: relabelled(content, b"blk.0.attn_k.weight", 17),
    "'blk.0.attn_k.weight' as type 999": lambda content: relabelled(content, b"blk.0.attn_k.weight", 999),
}


@pytest.mark.parametrize("said", DAMAGES)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, said):
    path = saved(tmp_path / "m.gguf")
    path.write_bytes(DAMAGES[said](path.read_bytes()))
    assert re.search(f"^{path} .*{said}", refusal(path))


def test_a_big_endian_file_is_refused(tmp_path):
    assert "big-endian" in refusal(saved(tmp_path / "m.gguf", kind="F32", endianess=gguf.GGUFEndian.BIG))


def test_no_changed_byte_of_a_header_gives_anything_but_a_folder_or_a_refusal(tmp_path):
    path = saved(tmp_path / "m.gguf", tokenizer_keys(tokens=None, token_type=None) | {"llama.vocab_size": 262})
    content, refused = path.read_bytes(), 0
    places = range(0, gguf.GGUFReader(path).data_offset, 3)
    for at in places:
        (changed := tmp_path / f"{at}.gguf").write_bytes(content[:at] + bytes([content[at] ^ 0x88]) + content[at + 1 :])
        try:
            fetch_folder(str(changed))
        except StartupError:
            refused += 1
    assert refused > len(places) * 0.8


def test_any_part_of_a_split_file_names_the_model_and_a_missing_one_is_named(tmp_path):
    saved(tmp_path / "m.gguf", split_max_tensors=4)
    first, second, third = parts = sorted(tmp_path.glob("*.gguf"))
    [folder] = {fetch_folder(str(part)) for part in parts}
    assert checkpoint.weight_files(folder, {}) == parts
    assert "is part 1 of 3 by its split.no" in refusal(first.rename(tmp_path / "alone.gguf"))
    assert f"Part 1 of 3 is missing; download {first.name}" in refusal(third)
    first.write_bytes(second.read_bytes())
    assert f"{first} is part 2 of 3" in refusal(third)


PUBLISHED = [
    *("M-Q4_K.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "m.iq4_xs.gguf", "M-BF16.gguf"),
    *("Q8_0/M-00001-of-00002.gguf", "Q8_0/M-00002-of-00002.gguf", "mmproj-F16.gguf", "M-f16.gguf", "README.md"),
    *("M-Q4_0_4_4.gguf", "big-Q5_0.gguf", "small-Q5_0.gguf", "imatrix.gguf"),
]


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ("Q4_K", "M-Q4_K.gguf"),
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("IQ4_XS", "m.iq4_xs.gguf"),
        ("F16", "M-f16.gguf"),
        ("Q8_0", "Q8_0/M-00001-of-00002.gguf"),
    ],
)
def test_a_quantization_picks_one_model(quantization, name):
    assert file_names.choose("a/b", PUBLISHED, quantization) == name


def test_a_quantization_that_picks_none_or_several_lists_the_choices():
    with pytest.raises(StartupError, match=r"no Q4_0; .* BF16, F16, IQ4_XS, Q4_0_4_4, .*a/b/small-Q5_0.gguf\.$"):
        file_names.choose("a/b", PUBLISHED, "Q4_0")
    with pytest.raises(StartupError, match=r"several .* a/b/big-Q5_0.gguf, a/b/small-Q5_0.gguf"):
        file_names.choose("a/b", PUBLISHED, "Q5_0")


def test_a_folder_of_files_needs_a_quantization_and_a_slip_in_a_path_is_told(tmp_path, monkeypatch):
    path = saved(tmp_path / "models/Q8_0/m.gguf")
    saved(tmp_path / "models/m-F16.gguf", kind="F16")
    monkeypatch.chdir(tmp_path)
    assert refusal("models") == "models holds GGUF files; give models:QUANT, where QUANT is one of F16, Q8_0."
    assert checkpoint.gguf_parts(fetch_folder("models:q8_0")) == [path]
    for slip in ("m.gguf", "models/Q8_0/n.gguf", "./a/b/c.gguf", "/a/b/c.gguf"):
        assert refusal(slip).startswith(f"There is no file {slip};")
    assert refusal("./model:Q8_0").startswith("There is no folder ./model;")


def test_load_format_must_be_the_models(tmp_path):
    model = str(saved(tmp_path / "m.gguf"))
    assert fetch_weights(WorkerSettings(model=model, load_format="gguf")).served_names == (model,)
    with pytest.raises(StartupError, match="--load-format is safetensors, but the model is in gguf"):
        fetch_weights(WorkerSettings(model=model, load_format="safetensors"))


def test_overrides_apply_and_another_tokenizer_replaces_one_that_is_refused(tmp_path):
    model = str(saved(tmp_path / "m.gguf", tokenizer_keys(model="gpt2", pre="novel")))
    assert re.search("tokenizer.ggml.pre' to 'novel'.* --tokenizer", refusal(model))
    other, overrides = str(saved(tmp_path / "other.gguf")), {"max_position_embeddings": 99}
    config = fetch_weights(WorkerSettings(model=model, tokenizer=other, hf_overrides=overrides))
    assert config.max_model_len == 99
    assert config.tokenizer_fingerprint == fetch_weights(WorkerSettings(model=other)).tokenizer_fingerprint


def test_the_largest_gemma_scales_its_queries_as_its_config_does(tmp_path):
    """google/gemma-3-27b-it has 62 layers and a query_pre_attn_scalar of hidden_size / heads. No key says so."""
    metadata, tensors = tiny()
    metadata = {key.replace("llama.", "gemma3."): value for key, value in metadata.items()}
    metadata |= {"general.architecture": "gemma3", "gemma3.attention.head_count": 4, "gemma3.attention.key_length": 16}
    metadata |= {"gemma3.attention.head_count_kv": 2, "gemma3.attention.sliding_window": 8}
    layer = {name.removeprefix("blk.0."): tensors.pop(name) for name in list(tensors) if name.startswith("blk.")}
    layer |= {"attn_q.weight": np.ones((64, 32)), "attn_output.weight": np.ones((32, 64))}
    layer |= {f"attn_{part}_norm.weight": np.ones(16) for part in "qk"}
    layer |= {f"post_{part}_norm.weight": np.ones(32) for part in ("attention", "ffw")}
    for count, scalar in ((62, 8), (12, 16)):
        layers = {f"blk.{index}.{name}": value for index in range(count) for name, value in layer.items()}
        config = config_of(write(tmp_path / "m.gguf", metadata | {"gemma3.block_count": count}, tensors | layers))
        assert config["query_pre_attn_scalar"] == scalar
        assert [index for index, kind in enumerate(config["layer_types"]) if kind == "full_attention"][:2] == [5, 11]


@pytest.mark.parametrize(("stated", "amplitude"), [(None, 1.1386), (1.25, 1.25), (0.878, 1.1386)])
def test_yarns_attention_factor_applies_unless_it_was_a_multiplier(tmp_path, stated, amplitude):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 16, "yarn_attn_factor": stated}
    config = config_of(saved(tmp_path / "m.gguf", {f"llama.rope.scaling.{key}": value for key, value in keys.items()}))
    assert config["rope_parameters"]["attention_factor"] == pytest.approx(amplitude, abs=1e-4)


def test_sampling_defaults_and_end_tokens_come_from_the_file(tmp_path):
    metadata, _ = tiny()
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    tokens[10:12], types[10:12] = ["<end_of_turn>", "<|end|>"], [4, 1]
    keys = tokenizer_keys(tokens=tokens, token_type=types, eos_token_id=5, eot_token_id=6, eom_token_id=7)
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 2}
    model = str(
        saved(tmp_path / "m.gguf", keys | {f"general.sampling.{key}": value for key, value in sampling.items()})
    )
    config = fetch_model(settings := RenderSettings(model=model), weights=False)
    assert defaults.eos_token_ids(config, settings, None) == [2, 5, 6, 7, 10, 11]
    with pytest.raises(StartupError, match=r"--override-generation-config '(.*general.sampling.mirostat.*)'") as caught:
        defaults.sampling_defaults(config, settings)
    settings = RenderSettings(model=model, override_generation_config=str(caught.value).split("'")[1])
    found = defaults.sampling_defaults(config, settings)
    found = found.temperature, found.top_k, found.top_p, found.min_p, found.repetition_penalty
    assert found == pytest.approx((0.6, 20, 0.95, 0.05, 1.1))


def test_the_derived_folder_follows_a_replaced_file_and_is_mended(tmp_path):
    path = saved(tmp_path / "m.gguf")
    folder, status = fetch_folder(str(path)), path.stat()
    (folder / "config.json").write_text("{}")
    assert config_of(path)["max_position_embeddings"] == 64
    saved(tmp_path / "new.gguf", {"llama.context_length": 65}).replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert config_of(path)["max_position_embeddings"] == 65
    with pytest.raises(StartupError, match="changed while Tercet started"):
        source.read_tensors(folder)


def test_concurrent_starts_share_a_whole_folder(tmp_path, cache):
    def start(_):
        folder = fetch_folder(path, parts=BOTH)
        return folder, checkpoint.tokenizer_fingerprint(folder), json.dumps(checkpoint.read_config(folder, {}))

    path = str(saved(tmp_path / "m.gguf"))
    with ThreadPoolExecutor(8) as threads:
        [(folder, *_)] = set(threads.map(start, range(8)))
    assert list(cache.iterdir()) == [folder]


def test_without_a_home_to_write_to_the_temporary_folder_serves(tmp_path, monkeypatch):
    path = saved(tmp_path / "m.gguf")
    (tmp_path / "home").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert fetch_folder(str(path)).is_relative_to(tmp_path / f"tercet-gguf-{os.getuid()}")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "home"))
    assert "set XDG_CACHE_HOME" in refusal(path)


def test_only_the_process_that_derives_the_folder_imports_the_package(tmp_path):
    fetch_folder(path := str(saved(tmp_path / "m.gguf")))
    code = (
        "import sys; from tercet.model import fetch; from tercet.model.gguf import source; "
        "assert source.read_tensors(fetch.fetch_folder(sys.argv[1])); assert not {'gguf', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
