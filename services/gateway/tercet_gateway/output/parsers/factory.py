"""Puts together the parser that a request's rules ask for."""

from collections.abc import Iterable
from functools import partial

from tercet.model.reasoning import MARKERS
from tercet.v1.render_pb2 import REASONING_ENDED
from tercet_gateway.output.parsers.answer import read_named, read_plain, read_with_calls
from tercet_gateway.output.parsers.base import Parsed, ParseRules, ReplyParser
from tercet_gateway.output.parsers.harmony import HARMONY_MARKERS, read_harmony
from tercet_gateway.output.parsers.json_calls import HERMES, LLAMA, MISTRAL, REQUIRED
from tercet_gateway.output.parsers.markers import MarkerMatcher, Piece
from tercet_gateway.output.parsers.pythonic import PYTHONIC
from tercet_gateway.output.parsers.reader import END, Reader, Step
from tercet_gateway.output.parsers.thinking import read_thinking
from tercet_gateway.output.parsers.xml_calls import XML

_CALL_FORMATS = {
    "": None,
    "hermes": HERMES,
    "llama3_json": LLAMA,
    "mistral": MISTRAL,
    "openai": None,  # its calls are messages of their own, outside the answer
    "pythonic": PYTHONIC,
    "qwen3_coder": XML,
    "qwen3_xml": XML,
}


class _Parser:
    """Runs the steps one after another, each as far as the input allows."""

    def __init__(self, matcher: MarkerMatcher, reader: Reader, steps: Iterable[Step[None]]) -> None:
        self._matcher, self._reader = matcher, reader
        self._pauses = (pause for step in steps for pause in step)
        next(self._pauses)

    @property
    def in_reasoning(self) -> bool:
        return self._reader.saw_reasoning

    def feed(self, token_id: int | None, text: str, out: Parsed) -> None:
        self._reader.saw_reasoning = self._reader.reasoning
        self._read(self._matcher.feed(token_id, text), out)

    def finish(self, out: Parsed) -> None:
        self._read([*self._matcher.flush(), (END, True)], out)

    def _read(self, pieces: list[Piece], out: Parsed) -> None:
        for text, is_marker in pieces:
            if text:
                self._reader.supply(text, is_marker)
                next(self._pauses, None)
        self._reader.reply.move_to(out)


def make_parser(rules: ParseRules) -> ReplyParser:
    """For one choice of one request."""
    reader = Reader()
    markers: list[str] = []
    if rules.named:
        answer = partial(read_named, reader, rules.named)
    elif calls := REQUIRED if rules.required else _CALL_FORMATS[rules.tool_parser]:
        answer = partial(read_with_calls, reader, calls, {tool["name"]: tool for tool in rules.tools})
        markers += filter(None, (calls.opening, *calls.other_markers))
    else:
        answer = partial(read_plain, reader)

    if rules.reasoning_parser == "openai_gptoss" or rules.tool_parser == "openai":
        markers += HARMONY_MARKERS
        steps = [read_harmony(reader, rules.reasoning, answer, calls=bool(rules.tool_parser))]
    elif rules.reasoning_parser and rules.reasoning != REASONING_ENDED:
        (opening,), closing = MARKERS[rules.reasoning_parser].opening, MARKERS[rules.reasoning_parser].closing
        markers += (opening, closing)
        steps = [read_thinking(reader, opening, closing, rules), answer()]
    else:
        steps = [answer()]
    return _Parser(MarkerMatcher(markers, rules.vocabulary, rules.skip_special_tokens), reader, steps)
