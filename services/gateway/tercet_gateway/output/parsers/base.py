"""What a parser is told, and what it yields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tercet.model.vocabulary import Vocabulary
from tercet.v1.render_pb2 import REASONING_ENDED, Reasoning


@dataclass(frozen=True)
class ParserParams:
    vocabulary: Vocabulary
    skip_special_tokens: bool = True  # those that are not part of the markup
    reasoning_parser: str = ""
    reasoning: Reasoning.ValueType = REASONING_ENDED
    constrained: bool = False  # then the answer's own leading whitespace may matter
    tools: Sequence[Mapping[str, Any]] = ()  # each tool's `function`
    # At most one of these three is set. With none, the answer is all content.
    tool_parser: str = ""
    required: bool = False  # the answer is a JSON array of {"name": ..., "parameters": ...}
    named: str = ""  # the answer is the JSON arguments of this function


class CallDelta(NamedTuple):
    number: int  # 0 for a reply's first call
    name: str | None  # whole, in a call's first delta and no other
    arguments: str


@dataclass(slots=True)
class ParsedDelta:
    """A parser appends to this."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)
