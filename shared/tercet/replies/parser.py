"""Parses a reply by its format, token by token or whole."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from tercet.model.vocabulary import Vocabulary
from tercet.replies.calls import Tools
from tercet.replies.markup import Alphabet
from tercet.replies.parts import PartReader, Syntax
from tercet.replies.reader import Reader
from tercet.replies.reply import ParsedDelta, Reply
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, REASONING_POSSIBLE, GetVocabularyResponse, Reasoning
from tercet.v1.reply_format_pb2 import ReplyFormat

_PLAIN_TEXT = Vocabulary(GetVocabularyResponse())
_SYNTAXES: WeakKeyDictionary[Vocabulary, Callable[[bytes, bool, bool], Syntax]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ParserParams:
    vocabulary: Vocabulary
    reply_format: ReplyFormat
    tools: Sequence[Mapping[str, Any]] = ()  # the `function` of each tool that may be called
    reasoning: Reasoning.ValueType = REASONING_ENDED  # where the prompt leaves the model
    skip_special_tokens: bool = True  # those that are neither markup nor inside a call's arguments
    constrained: bool = False  # the answer follows a constraint, so calls can only take its place
    exact: bool = (
        False  # a grammar holds the calls, so a value between tags ends at the first closing that is spelled rightly
    )
    schemas: Mapping[str, str] = field(default_factory=dict)  # of the functions whose arguments must be valid


class ReplyParser:
    """For one choice of one request."""

    def __init__(self, params: ParserParams) -> None:
        syntax = _syntax(params)
        self._markers = syntax.alphabet.by_id
        self._skipped = params.vocabulary.special_ids if params.skip_special_tokens else frozenset()
        self._reader = Reader(syntax.alphabet)
        self._parts = PartReader(
            self._reader,
            syntax,
            Tools(params.tools, params.schemas),
            constrained=params.constrained,
            exact=params.exact,
        )
        is_open = params.reasoning == REASONING_OPEN and params.reply_format.HasField("reasoning")
        self._steps = self._parts.read(in_reasoning=is_open)
        next(self._steps)

    @property
    def in_reasoning(self) -> bool:
        """Whether the last piece fed belonged to the reasoning or to its markers."""
        return self._parts.saw_reasoning

    def feed(self, token_id: int | None, text: str, out: ParsedDelta) -> None:
        """One token's text, special tokens too. The id is None for a fragment of a token, which is never a marker."""
        self._parts.saw_reasoning = self._parts.in_reasoning
        if token_id in self._markers:
            # The text may also begin with the remains of a broken character.
            text = text.replace(*self._markers[token_id])
        elif token_id in self._skipped and not self._reader.in_arguments:
            return
        self._reader.supply(text)
        next(self._steps, None)
        self._reader.output.move_to(out)

    def finish(self, out: ParsedDelta, *, is_cut: bool = False) -> None:
        """No more will come. `is_cut`: the model did not choose to end here."""
        self._reader.end(is_cut=is_cut)
        next(self._steps, None)
        self._reader.output.move_to(out)


def parse_reply(
    reply_format: ReplyFormat,
    text: str,
    tools: Sequence[Mapping[str, Any]] = (),
    reasoning: Reasoning.ValueType = REASONING_POSSIBLE,
) -> Reply:
    """A whole reply as plain text, in which every marker is spelled out."""
    parser, out = ReplyParser(ParserParams(_PLAIN_TEXT, reply_format, tools, reasoning)), ParsedDelta()
    parser.feed(None, text, out)
    parser.finish(out)
    return out.whole()


def _syntax(params: ParserParams) -> Syntax:
    if (build := _SYNTAXES.get(params.vocabulary)) is None:
        build = _SYNTAXES[params.vocabulary] = functools.lru_cache(64)(
            functools.partial(_build_syntax, params.vocabulary.markers)
        )
    serialized = params.reply_format.SerializeToString(deterministic=True)
    return build(serialized, params.reasoning != REASONING_ENDED, bool(params.tools))


def _build_syntax(markers: Mapping[str, int], serialized: bytes, reasons: bool, calls: bool) -> Syntax:
    described = ReplyFormat.FromString(serialized)
    if not reasons:
        described.ClearField("reasoning")
    if not calls:
        described.ClearField("calls")
    return Syntax(described, Alphabet(described, markers))
