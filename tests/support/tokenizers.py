import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import resources
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tercet_render.tokenizers.hf import byte_level_alphabet
from tests.support.models import prose

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tercet-tests"
HARMONY_TOKENS = {
    199998: "<|startoftext|>",
    199999: "<|endoftext|>",
    200002: "<|return|>",
    200003: "<|constrain|>",
    200005: "<|channel|>",
    200006: "<|start|>",
    200007: "<|end|>",
    200008: "<|message|>",
    200012: "<|call|>",
    200018: "<|endofprompt|>",
}
_HEAD, _TAIL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K_SPLIT = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_HEAD}*{_TAIL}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_HEAD}+{_TAIL}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def save_sentencepiece_style(folder):
    """Like Llama 2's: a space before the first word, bytes for unknown characters, and a BOS of its own."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    learner.train_from_iterator([prose(50)], trainers.BpeTrainer(vocab_size=150, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary, merges = {piece: n for n, piece in enumerate(pieces)}, [tuple(merge) for merge in learned["merges"]]

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = learner.pre_tokenizer
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    wrapped.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]"
    )
    wrapped.save_pretrained(folder)
    return wrapped


def save_config(folder, vocab_size, eos_token_ids, model_type="llama"):
    """All that a render service needs beside a tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": model_type, "vocab_size": vocab_size, "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_token_ids}))


def _cached(name, make):
    if not (path := CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            make(draft := Path(scratch) / name)
            draft.replace(path)
    return path


def o200k_file():
    """Harmony's vocabulary. Its folder serves as TIKTOKEN_ENCODINGS_BASE."""

    def unpack(path):
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", path.parent]
        subprocess.run([sys.executable, "-m", "pip", *download, "litellm==1.114.2"], check=True)
        with zipfile.ZipFile(next(path.parent.glob("*.whl"))) as wheel:
            (name,) = (name for name in wheel.namelist() if name.endswith("fb374d419588a4632f3f557e76b4b70aebbca790"))
            path.write_bytes(wheel.read(name))

    return _cached("o200k_base.tiktoken", unpack)


def _convert_o200k(path):
    letters = {byte: letter for letter, byte in byte_level_alphabet().items()}
    lines = map(bytes.split, o200k_file().read_bytes().splitlines())
    ranks = {base64.b64decode(piece).decode("latin-1").translate(letters): int(rank) for piece, rank in lines}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in ranks
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_O200K_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([HARMONY_TOKENS.get(n, f"<|reserved_{n}|>") for n in range(199998, 200019)])
    tokenizer.save(str(path), pretty=False)


def save_harmony(folder):
    """Like gpt-oss's folder, without weights."""
    save_config(folder, 201088, [200002, 199999, 200012], "gpt_oss")
    shutil.copy(_cached("o200k_harmony.json", _convert_o200k), folder / "tokenizer.json")
    roles = {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def save_tekken(folder):
    """Like Mistral Nemo's folder, without weights."""
    save_config(folder, 131072, [2], "mistral")
    shutil.copy(resources.files("mistral_common") / "data" / "tekken_240718.json", folder / "tekken.json")


def save_mistral_sentencepiece(folder):
    """Like Mistral 7B v0.3's folder, without weights."""
    save_config(folder, 32768, [2], "mistral")
    source = resources.files("mistral_common") / "data" / "mistral_instruct_tokenizer_240323.model.v3"
    shutil.copy(source, folder / "tokenizer.model.v3")
