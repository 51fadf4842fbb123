"""Feeds text to a parser as a tokenizer would, and merges what comes out."""

import re
from typing import NamedTuple

import orjson

from tercet.model.vocabulary import Vocabulary
from tercet.v1.render_pb2 import GetVocabularyResponse
from tercet_gateway.output.parsers.base import ParsedDelta, ParserParams
from tercet_gateway.output.parsers.parser import make_parser

ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = [
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<pad>"),
    *(f"<|{name}|>" for name in ("python_tag", "python_start", "python_end")),
    *(f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call", "return")),
]
ORDINARY = 0
TOKENS = Vocabulary(
    GetVocabularyResponse(
        token_bytes=[text.encode() for text in ("x", *ADDED, *SPECIAL)],
        added_token_ids=range(1, 1 + len(ADDED)),
        special_token_ids=range(1 + len(ADDED), 1 + len(ADDED) + len(SPECIAL)),
    )
)
TEXT = Vocabulary(GetVocabularyResponse(token_bytes=[b"x"]))
MARKER = re.compile(f"({'|'.join(map(re.escape, TOKENS.markers))})")
_MARKERS = [*ADDED, *SPECIAL]
BYTES = Vocabulary(
    GetVocabularyResponse(
        token_bytes=[*(bytes([byte]) for byte in range(256)), *(marker.encode() for marker in _MARKERS)],
        added_token_ids=range(256, 256 + len(_MARKERS)),
        special_token_ids=range(256 + len(ADDED), 256 + len(_MARKERS)),
    )
)
EOS = BYTES.markers["<pad>"]

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/Loop"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["number", "string"]},
    "level": {"enum": ["1", "2"]},
    "any": {},
    "broken": {"type": [{}], "anyOf": 3, "$ref": "#/properties/s/type/x"},
}
LOOP = {"anyOf": [{"type": "object"}, {"$ref": "#/$defs/Loop"}]}
TOOLS = [{"name": "f", "parameters": {"properties": PROPERTIES, "$defs": {"Loop": LOOP}}}, {"name": "g"}]


class Result(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()


def parser_for(vocabulary=TOKENS, **rules):
    return make_parser(ParserParams(vocabulary, tools=TOOLS, **rules))


def tokenize(text, vocabulary, cuts=()):
    """A marker of the vocabulary is one token. Other text is cut at these offsets."""
    cuts, offset, tokens = set(cuts), 0, []
    for part in MARKER.split(text) if vocabulary.markers else [text]:
        if part in vocabulary.markers:
            tokens.append((vocabulary.markers[part], part))
        elif part:
            starts = [at for at in range(len(part)) if at == 0 or offset + at in cuts]
            tokens += [(ORDINARY, part[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)]
        offset += len(part)
    return tokens


def byte_tokens(text):
    parts = ([BYTES.markers[part]] if part in _MARKERS else part.encode() for part in MARKER.split(text))
    return [token_id for part in parts for token_id in part]


def merge(out):
    calls = []
    for number, name, arguments in out.calls:
        if name is not None:
            calls.append((name, []))
        assert number == len(calls) - 1
        assert name or arguments
        calls[-1][1].append(arguments)
    result = Result(out.reasoning, out.content, tuple((name, "".join(parts)) for name, parts in calls))
    orjson.dumps(tuple(result))
    return result


def feed(tokens, vocabulary=TOKENS, finish=True, **rules):
    parser, out = parser_for(vocabulary, **rules), ParsedDelta()
    for token_id, text in tokens:
        parser.feed(token_id, text, out)
    if finish:
        parser.finish(out)
    return merge(out)


def parse(text, vocabulary=TOKENS, cuts=(), **rules):
    return feed(tokenize(text, vocabulary, cuts), vocabulary, **rules)
