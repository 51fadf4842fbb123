"""A GGUF file's tokenizer, against the libraries that such vocabularies were made with."""

import base64
import inspect
import io
import json
import random
from importlib import resources

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers
from gguf import TokenType
from transformers.convert_slow_tokenizer import TikTokenConverter

from tercet.model import grammar_tokenizer
from tercet.model.fetch import fetch_folder
from tercet_render.tokenizers.hf import HfTokenizer, byte_level_alphabet
from tests.support.gguf_files import describe_sentencepiece, describe_smollm_tokenizer, tiny, tokenizer_keys, write
from tests.support.models import prose
from tests.support.tokenizers import _O200K_SPLIT, o200k_file

MISTRAL_DATA = resources.files("mistral_common") / "data"
_BITS = [
    *("Hello", "world", "camelCase", "HTTPServer", "I'M", "it's", "we'LL", "1234567", "3.14", "²", "٣٤", "cafe\u0301"),
    *("naïve", "Привет", "日本語", "🦙", "👩‍👩‍👧", "a/b", "://", "!!!", "?\n", "();\n/", "_", "\u00a0", "\u200b"),
    *(" ", " ", " ", "  ", " " * 7, " " * 19, "\t", "\n", "\n\n", "\n\n\n", "\r\n", " \n "),
]
TEXTS = [*_BITS, prose(5), *("".join(random.Random(seed).choices(_BITS, k=12)) for seed in range(200))]


def load(tmp_path, keys):
    folder = fetch_folder(
        str(write(tmp_path / "v.gguf", {"general.architecture": "llama"} | keys)), parts=("tokenizer",)
    )
    return HfTokenizer(folder), folder


def assert_same_ids(tokenizer, encode):
    assert [text for text in TEXTS if tokenizer.encode(text) != encode(text)] == []


def test_smollm_has_its_own_tokenizers_ids_bytes_and_template(tmp_path, chat_folder):
    (tokenizer, _), own = load(tmp_path, describe_smollm_tokenizer(chat_folder)), HfTokenizer(chat_folder)
    # transformers' class for this folder drops the file's split at digits, which shows after a run of spaces.
    saved = tokenizers.Tokenizer.from_file(str(chat_folder / "tokenizer.json"))
    assert_same_ids(tokenizer, lambda text: saved.encode(text).ids)
    marked = "<|im_start|>user\n hi<|im_end|>"
    assert tokenizer.encode(marked, add_special_tokens=True) == own.encode(marked, add_special_tokens=True)
    assert tokenizer.encode_literally(marked) == own.encode_literally(marked)
    assert tokenizer.vocabulary(49152) == own.vocabulary(49152)
    assert tokenizer.templates["default"].text == own.templates["default"].text


@pytest.fixture(scope="module")
def byte_level():
    """The commonest of o200k's tokens: their ranks, and the tokens and merges that a converter makes of them."""
    lines = map(bytes.split, o200k_file().read_bytes().splitlines()[:12000])
    ranks = {base64.b64decode(piece): int(rank) for piece, rank in lines}
    letters = {byte: letter for letter, byte in byte_level_alphabet().items()}
    vocab = {piece.decode("latin-1").translate(letters): rank for piece, rank in ranks.items()}
    cuts = ((token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token)))
    return ranks, vocab, [pair for pair in cuts if set(pair) <= vocab.keys()]


def byte_level_keys(byte_level, pre, added=(), **more):
    _, vocab, merges = byte_level
    tokens, types = [*vocab, *added], [TokenType.NORMAL] * len(vocab) + list(dict(added).values())
    keys = {"tokens": tokens, "token_type": list(map(int, types)), "merges": list(map(" ".join, merges))}
    return tokenizer_keys(model="gpt2", pre=pre, bos_token_id=0, **keys, **more)


@pytest.mark.parametrize("pre", ["gpt-2", "qwen2", "qwen35", "llama-bpe", "tekken", "gpt-4o", "kimi-k2"])
def test_text_is_split_as_the_models_own_library_splits_it(tmp_path, byte_level, pre):
    ranks, vocab, merges = byte_level
    if name := {"gpt-2": "GPT2", "qwen2": "Qwen2", "qwen35": "Qwen3_5"}.get(pre):
        own = getattr(transformers, f"{name}Tokenizer")(dict(vocab), merges)
    else:
        pattern = {
            "llama-bpe": lambda: inspect.signature(TikTokenConverter).parameters["pattern"].default,
            "tekken": lambda: json.loads((MISTRAL_DATA / "tekken_240718.json").read_bytes())["config"]["pattern"],
            "gpt-4o": lambda: _O200K_SPLIT,
            "kimi-k2": lambda: (
                r"[\p{Han}]+|" + _O200K_SPLIT.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"[\r\n/]", r"[\r\n]")
            ),
        }[pre]()
        own = tiktoken.Encoding(pre, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    keys = byte_level_keys(byte_level, pre, {"<s>": TokenType.CONTROL}) | tokenizer_keys(bos_token_id=len(vocab))
    tokenizer, _ = load(tmp_path, keys)
    assert_same_ids(tokenizer, own.encode)
    assert tokenizer.encode("", add_special_tokens=True) == [len(vocab)] * (pre in ("llama-bpe", "tekken"))


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("deepseek-v3", "a1234 b日本のx.py ($5)\n", ["a", "123", "4", " b", "日本の", "x", ".py", " ($", "5", ")\n"]),
        ("kimi-k2", "ab日本cdEf's;\n/", ["ab", "日本", "cd", "Ef's", ";\n", "/"]),
        ("qwen35", "किताब 12", ["किताब", " ", "1", "2"]),
        ("glm4", "it's 1234", ["it", "'s", " ", "123", "4"]),
    ],
)
def test_words_end_where_a_small_vocabulary_would_not_show_it(tmp_path, byte_level, pre, text, words):
    tokenizer, _ = load(tmp_path, byte_level_keys(byte_level, pre))
    found = tokenizer.hf.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:stop] for _, (start, stop) in found] == words


def test_in_harmony_the_end_of_a_message_does_not_end_the_reply(tmp_path, byte_level):
    added, first = dict.fromkeys(("<|return|>", "<|end|>", "<|call|>"), TokenType.CONTROL), len(byte_level[1])
    _, folder = load(tmp_path, byte_level_keys(byte_level, "gpt-4o", added))
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [first, first + 2]


def test_gemma4s_kind_follows_its_merges_and_keeps_its_control_tokens(tmp_path):
    controls, spelled = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("l", "o"), ("▁", "▁"), ("l", "l"), ("\n", "\n"), ("o", "r"), ("▁", "w"), ("▁▁", "▁")]
    tokens = [*controls, '<|"|>', *spelled, *"lorw▁\n", *map("".join, merges)]
    types = [TokenType.CONTROL] * 5 + [TokenType.USER_DEFINED] + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * 13
    keys = {"tokens": tokens, "token_type": list(map(int, types)), "merges": list(map(" ".join, merges))}
    tokenizer, _ = load(tmp_path, tokenizer_keys(model="gemma4", bos_token_id=2, add_bos_token=False, **keys))
    own = transformers.GemmaTokenizer({token: index for index, token in enumerate(tokens)}, merges)
    assert_same_ids(tokenizer, lambda text: own.encode(text, add_special_tokens=False))
    assert tokenizer.encode('<|"|>', add_special_tokens=True) == [2, 5]
    assert 5 in tokenizer.vocabulary(len(tokens)).special_token_ids


def test_each_token_has_the_role_of_its_type_and_a_mislabelled_end_is_mended(tmp_path, byte_level):
    added = {"<|im_end|>": TokenType.NORMAL, "<think>": TokenType.USER_DEFINED, "[PAD9]": TokenType.UNUSED}
    end, think, padding = range(len(byte_level[1]), len(byte_level[1]) + 3)
    keys = byte_level_keys(byte_level, "qwen2", added, eos_token_id=end, add_eos_token=True)
    tokenizer, _ = load(tmp_path, keys | tokenizer_keys(bos_token_id=None) | {"tokenizer.chat_template.tool_use": "t"})
    assert tokenizer.encode("<think><|im_end|>", add_special_tokens=True) == [think, end, end]
    vocabulary = tokenizer.vocabulary(padding + 1)
    assert (vocabulary.special_token_ids, vocabulary.added_token_ids) == ([end], [end, think])
    assert vocabulary.token_bytes[think:] == [b"<think>", b""]
    assert tokenizer.templates["tool_use"].text == "t"


@pytest.fixture(scope="module")
def mistral():
    return sentencepiece.SentencePieceProcessor(str(MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3"))


def test_mistrals_sentencepiece_has_its_ids_and_spells_them_for_grammars(tmp_path, mistral):
    tokenizer, folder = load(tmp_path, describe_sentencepiece(mistral))
    assert_same_ids(tokenizer, mistral.encode)
    opening, closing = mistral.piece_to_id(["[INST]", "[/INST]"])
    for turn in ("[INST] Hi there[/INST]", "[INST]Hi there[/INST]"):
        assert tokenizer.encode(turn, add_special_tokens=True) == [1, opening, *mistral.encode("Hi there"), closing]
    spelled, grammars = tokenizer.vocabulary(32768).token_bytes, grammar_tokenizer.load(folder, 32768)
    for text in TEXTS:
        assert b"".join(spelled[token] for token in tokenizer.encode(text)).decode() == f" {text}"
        assert grammars.decode_bytes(grammars.tokenize_str(text)).decode() == text


def test_a_vocabulary_that_lost_its_scores_merges_in_the_order_of_its_ids(tmp_path, mistral):
    tokenizer, _ = load(tmp_path, describe_sentencepiece(mistral) | tokenizer_keys(scores=[-1000.0] * 32768))
    assert_same_ids(tokenizer, mistral.encode)


@pytest.mark.parametrize("spaces_are_plain", [False, True])
def test_gemmas_kind_has_no_prefix_and_finds_user_defined_runs_first(tmp_path, spaces_are_plain):
    user_defined = ["\n", "\n\n", "▁▁", "▁▁▁", "▁" * 4, "<td>"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(200).split(". ")),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        user_defined_symbols=user_defined,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    own = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    keys = describe_sentencepiece(own, user_defined) | tokenizer_keys(add_space_prefix=False)
    if spaces_are_plain:  # as newer converters write them
        tokens = keys["tokenizer.ggml.tokens"]
        tokens[:] = [token.replace("▁", " ") if token in user_defined else token for token in tokens]
    tokenizer, _ = load(tmp_path, keys)
    assert_same_ids(tokenizer, own.encode)
    assert tokenizer.vocabulary(400).token_bytes[own.piece_to_id("▁▁")] == b"  "


def test_phi3s_control_tokens_swallow_the_whitespace_after_them(tmp_path):
    keys = {key: value for key, value in tiny()[0].items() if key.startswith("tokenizer.")}
    newline, space, a, space_a = 3 + ord("\n"), 259, 260, 261
    assert load(tmp_path, keys)[0].encode("</s>\na") == [2, space, newline, a]
    assert load(tmp_path, keys | {"general.architecture": "phi3"})[0].encode("</s>\na") == [2, space_a]
    assert load(tmp_path, keys | tokenizer_keys(**{"metaspace.prepend_scheme": "first"}))[0].encode("</s>a") == [2, a]
