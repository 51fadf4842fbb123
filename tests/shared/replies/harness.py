"""Feeds text to a parser as a tokenizer would, and merges what comes out."""

import re

import orjson

from tercet.model.vocabulary import Vocabulary
from tercet.replies.parser import ParserParams, ReplyParser
from tercet.replies.reply import ParsedDelta
from tercet.v1.render_pb2 import REASONING_POSSIBLE, GetVocabularyResponse
from tests.shared.replies.formats import FORMATS

ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_WRITTEN = b"".join(described.SerializeToString() for described in FORMATS.values()).decode(errors="ignore")
SPECIAL = [
    *("<pad>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "｜X｜", "]<]ns[>["),
    *sorted(set(re.findall(r'<\|[\w/"]+\|?>|<\w+\|>', _WRITTEN))),
]
_MARKERS = [*ADDED, *SPECIAL]
_MARKER = re.compile(f"({'|'.join(map(re.escape, _MARKERS))})")
ORDINARY = ord("x")
TOKENS = Vocabulary(
    GetVocabularyResponse(
        token_bytes=[*(bytes([byte]) for byte in range(256)), *(marker.encode() for marker in _MARKERS)],
        added_token_ids=range(256, 256 + len(_MARKERS)),
        special_token_ids=range(256 + len(ADDED), 256 + len(_MARKERS)),
    )
)
TEXT = Vocabulary(GetVocabularyResponse(token_bytes=TOKENS.token_bytes[:256]))
EOS = TOKENS.markers["<pad>"]

PROPERTIES = {
    "s": {"type": "string"},
    "path": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/Loop"},
    "numbers": {"type": "array", "items": {"type": "number"}},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["number", "string"]},
    "level": {"enum": ["1", "2"]},
    "nullable": {"allOf": [{"$ref": "#/properties/n"}, {"description": ""}], "nullable": True},
    "any": {"anyOf": [{}, {"type": "null"}]},
    "broken": {"type": [{}], "anyOf": 3, "$ref": "#/properties/s/type/x"},
}
_MEMBERS = {"k": {"type": "array", "items": {"type": "integer"}}, "zip": {"type": "string"}}
LOOP = {"anyOf": [{"type": "object", "properties": _MEMBERS}, {"$ref": "#/$defs/Loop"}]}
TOOLS = [{"name": "f", "parameters": {"properties": PROPERTIES, "$defs": {"Loop": LOOP}}}, {"name": "g"}]


def parser_for(described, vocabulary=TOKENS, **params):
    return ReplyParser(
        ParserParams(vocabulary, described, **{"tools": TOOLS, "reasoning": REASONING_POSSIBLE} | params)
    )


def tokenize(text, vocabulary=TOKENS, cuts=()):
    """A marker of the vocabulary is one token. Other text is cut at these offsets."""
    cuts, offset, tokens = set(cuts), 0, []
    for part in _MARKER.split(text) if vocabulary.markers else [text]:
        if part in vocabulary.markers:
            tokens.append((vocabulary.markers[part], part))
        elif part:
            starts = [0, *sorted(at - offset for at in cuts if offset < at < offset + len(part))]
            tokens += [(ORDINARY, part[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)]
        offset += len(part)
    return tokens


def byte_tokens(text):
    parts = ([TOKENS.markers[part]] if part in _MARKERS else part.encode() for part in _MARKER.split(text))
    return [token_id for part in parts for token_id in part]


def merge(out):
    assert all(name or arguments for _, name, arguments in out.calls)
    reply = out.whole()
    orjson.dumps([reply.reasoning, reply.content, *map(list, reply.calls)])  # it is all valid Unicode
    return reply


def feed(described, tokens, vocabulary=TOKENS, finish=True, is_cut=False, **params):
    parser, out = parser_for(described, vocabulary, **params), ParsedDelta()
    for token_id, text in tokens:
        parser.feed(token_id, text, out)
    if finish:
        parser.finish(out, is_cut=is_cut)
    return merge(out)


def parse(described, text, vocabulary=TOKENS, cuts=(), **params):
    return feed(described, tokenize(text, vocabulary, cuts), vocabulary, **params)
