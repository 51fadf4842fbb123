"""The tokenizer.json, tokenizer_config.json and chat templates that a GGUF file stands for."""

import re
from collections import Counter
from typing import Any, NamedTuple

from gguf import TokenType

from tercet.model.gguf.file import GgufFile
from tercet.model.gguf.vocabulary import PREFIX, Vocabulary
from tercet.runtime.errors import quoted

_Json = dict[str, Any]
_WAY_OUT = "give the model's Hugging Face name or folder as --tokenizer"
_SPACE = "▁"
_MAX_PIECE_LEN = 512  # SentencePiece trains none longer
_TEMPLATE = "tokenizer.chat_template"
_ADDED_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN, TokenType.UNUSED)
_WITHOUT_EFFECT = re.compile(r".*_token_id|add_sep_token|clean_spaces|token_type_count|suppress_tokens|scores|merges")
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese and Japanese
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _WHITESPACE,
)


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _by_case(digits: str, ending: str = "", *, han_apart: bool = False) -> str:
    upper, lower = (rf"[{case}&&[^\p{{Han}}]]" if han_apart else case for case in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    han, slash = (r"\p{Han}+|", "") if han_apart else ("", "/")
    return rf"{han}{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|{_WHITESPACE}"


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits what the one before left
    ignore_merges: bool = False  # a word that is a token stays whole
    add_bos: bool = False
    nfc: bool = False


_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "phi-2"), _PreTokenizer((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), _PreTokenizer((_ONE, _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _PreTokenizer((_by_letters(_THREE),), True, True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _PreTokenizer((_by_letters(_THREE),))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_by_letters(_ONE),), nfc=True)),
    **dict.fromkeys(("tekken", "pixtral"), _PreTokenizer((_by_case(_ONE),), True, True)),
    **dict.fromkeys(("gpt-4o", "minimax-m2"), _PreTokenizer((_by_case(_THREE, f"{_CONTRACTION}?"),))),
    "kimi-k2": _PreTokenizer((_by_case(_THREE, f"{_CONTRACTION}?", han_apart=True),), ignore_merges=True),
    **dict.fromkeys(("glm4", "glm5"), _PreTokenizer((_by_letters(_THREE),), ignore_merges=True)),
    "qwen35": _PreTokenizer((_by_letters(_ONE, r"\p{L}\p{M}"),), nfc=True),
    "deepseek-v3": _PreTokenizer(_DEEPSEEK),
}


def derive(file: GgufFile, vocabulary: Vocabulary) -> dict[str, _Json | str]:
    """The files by name."""
    if vocabulary.model in ("none", "no_vocab") or not vocabulary.tokens:
        raise file.error(f"has no tokenizer; {_WAY_OUT}")
    if not vocabulary.is_sentencepiece and vocabulary.model != "gpt2":
        raise file.unsupported(f"{PREFIX}model", _WAY_OUT)
    pieces = _pieces(file, vocabulary)
    if vocabulary.is_sentencepiece:
        steps, add_bos = _sentencepiece(file, vocabulary, pieces), True
    else:
        steps, add_bos = _byte_level(file, pieces), _pre_tokenizer(file).add_bos
    ids = {name: index for name, role in _ROLES.items() if (index := vocabulary.token_id(role)) is not None}
    roles = {name: pieces[index] for name, index in ids.items() if index < len(pieces)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": _added_tokens(file, vocabulary, pieces),
        "post_processor": _post_processor(file, roles, ids, add_bos),
        **steps,
    }
    for key in file.unread_keys(PREFIX):
        if file.metadata[key] and not _WITHOUT_EFFECT.fullmatch(key.removeprefix(PREFIX)):
            raise file.unsupported(key, _WAY_OUT)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **roles}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config, **_templates(file)}


def _pieces(file: GgufFile, vocabulary: Vocabulary) -> list[str]:
    """Each token's text, without the unused ones that pad the vocabulary's end."""
    pieces, types = [token or f"[EMPTY_{index}]" for index, token in enumerate(vocabulary.tokens)], vocabulary.types
    while len(pieces) > 1 and types[len(pieces) - 1] == TokenType.UNUSED:
        pieces.pop()
    if vocabulary.is_sentencepiece:  # these are found in the text before its spaces are replaced
        for index in (index for index, kind in enumerate(types) if kind == TokenType.USER_DEFINED):
            pieces[index] = pieces[index].replace(_SPACE, " ")
    if len(set(pieces)) < len(pieces):
        raise file.error(f"has the token {quoted(Counter(pieces).most_common(1)[0][0])} twice; {_WAY_OUT}")
    return pieces


def _added_tokens(file: GgufFile, vocabulary: Vocabulary, pieces: list[str]) -> list[_Json]:
    # No key says that Phi-3's tokens swallow the whitespace after them. llama.cpp goes by the model's name.
    names = file.get("general.architecture", str, "") + file.get("general.name", str, "")
    strips = vocabulary.is_sentencepiece and bool(re.search("phi-?3", names, re.I))
    return [
        {
            "id": index,
            "content": piece,
            "special": kind != TokenType.USER_DEFINED,
            "rstrip": strips and piece not in _PHI3_KEEPS_SPACE_AFTER,
            **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
        }
        for index, (piece, kind) in enumerate(zip(pieces, vocabulary.types, strict=False))
        if kind in _ADDED_TYPES
    ]


def _post_processor(file: GgufFile, roles: dict[str, str], ids: dict[str, int], add_bos: bool) -> _Json:
    defaults = {"bos_token": add_bos, "eos_token": False}
    added = [name for name, default in defaults.items() if file.get(f"{PREFIX}add_{name}", bool, default)]
    if file.metadata[f"{PREFIX}model"] == "gemma4":  # it needs one, and llama.cpp too overrules a file that adds none
        added = sorted({"bos_token", *added})
    if missing := [name for name in added if name not in roles]:
        raise file.error(f"adds a {missing[0]} to every text, but names none in {PREFIX}{missing[0]}_id; {_WAY_OUT}")

    def around(text: str) -> list[_Json]:
        before, after = ([{"SpecialToken": {"id": name, "type_id": 0}}] * (name in added) for name in defaults)
        return [*before, {"Sequence": {"id": text, "type_id": 0}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {name: {"id": name, "ids": [ids[name]], "tokens": [roles[name]]} for name in added},
    }


def _pre_tokenizer(file: GgufFile) -> _PreTokenizer:
    if not (name := file.get(f"{PREFIX}pre", str, "")):
        raise file.error(f"lacks {PREFIX}pre, which says how text is split; {_WAY_OUT}")
    if name not in _PRE_TOKENIZERS:
        raise file.unsupported(f"{PREFIX}pre", _WAY_OUT)
    return _PRE_TOKENIZERS[name]


def _byte_level(file: GgufFile, pieces: list[str]) -> _Json:
    pre, vocab = _pre_tokenizer(file), {piece: index for index, piece in enumerate(pieces)}
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in pre.patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    merges = file.get(f"{PREFIX}merges", list)
    file.get(f"{PREFIX}add_space_prefix", bool, False)  # llama.cpp applies it to SentencePiece alone
    return {
        "normalizer": {"type": "NFC"} if file.get(f"{PREFIX}normalizer.nfc", bool, pre.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": pre.ignore_merges},
    }


def _sentencepiece(file: GgufFile, vocabulary: Vocabulary, pieces: list[str]) -> _Json:
    file.get(f"{PREFIX}pre", str, "")  # it is for byte-level vocabularies
    scheme = file.get(key := f"{PREFIX}metaspace.prepend_scheme", str, "")
    if scheme not in ("", "first", "always", "never"):
        raise file.unsupported(key, _WAY_OUT)
    if not file.get(f"{PREFIX}add_space_prefix", bool, vocabulary.model == "llama"):
        scheme = "never"

    def metaspace(replacement: str, scheme: str) -> _Json:
        return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": scheme, "split": False}

    # Metaspace adds no space before a space, which is right after a control token. SentencePiece does add one at the
    # text's start, and so does the first step here, since the normalizer has left it no spaces to see.
    prefixes = [metaspace(_SPACE, scheme)] if scheme else [metaspace(" ", "first"), metaspace(_SPACE, "always")]
    decoders: list[_Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *([] if scheme == "never" else [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]),
    ]
    unknown = vocabulary.token_id("unknown")
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": prefixes},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "vocab": {piece: index for index, piece in enumerate(pieces)},
            "merges": _merges(vocabulary, pieces) if vocabulary.model == "llama" else file.get(f"{PREFIX}merges", list),
            "unk_token": pieces[unknown] if unknown is not None and unknown < len(pieces) else None,
            "fuse_unk": True,
            "byte_fallback": True,
        },
    }


def _merges(vocabulary: Vocabulary, pieces: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a piece: the best score first, and among equals the leftmost."""
    rows = zip(pieces, vocabulary.for_each_token("scores", 0), vocabulary.types, strict=False)
    scores = {piece: score for piece, score, kind in rows if kind == TokenType.NORMAL}
    if len(set(scores.values())) == 1:  # converted from a tokenizer.json, where ids follow the ranks but for spaces
        scores = {piece: -index if piece.strip(_SPACE) else -len(pieces) for index, piece in enumerate(scores)}
    # Where runs of spaces tie, growing the longest is growing the leftmost.
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: (-scores[piece], -len(piece)))
        if len(piece) <= _MAX_PIECE_LEN
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _templates(file: GgufFile) -> dict[str, str]:
    templates = {"chat_template.jinja": file.get(_TEMPLATE, str, "")}
    for key in file.metadata:
        if named := re.fullmatch(rf"{re.escape(_TEMPLATE)}\.(\w{{1,100}})", key, re.ASCII):
            templates[f"additional_chat_templates/{named[1]}.jinja"] = file.get(key, str)
    return {name: text for name, text in templates.items() if text}
