"""Puts together the parser that a request asks for."""

from collections.abc import Callable, Iterable
from functools import partial

from tercet.model.reasoning import MARKERS
from tercet.v1.render_pb2 import REASONING_ENDED
from tercet_gateway.output.parsers.answer import read_named, read_with_calls
from tercet_gateway.output.parsers.base import ParsedDelta, ParserParams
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


class ReplyParser:
    """Runs the steps one after another, each as far as the input allows."""

    def __init__(self, matcher: MarkerMatcher, reader: Reader, steps: Iterable[Step[object]]) -> None:
        self._matcher, self._reader = matcher, reader
        self._pauses = (pause for step in steps for pause in step)
        next(self._pauses)

    @property
    def in_reasoning(self) -> bool:
        """Whether the last piece fed belonged to the reasoning or to its markers."""
        return self._reader.saw_reasoning

    def feed(self, token_id: int | None, text: str, out: ParsedDelta) -> None:
        """One token's text, special tokens too. The id is None for a fragment of a token, which is never a marker."""
        self._reader.saw_reasoning = self._reader.reasoning
        self._read(self._matcher.feed(token_id, text), out)

    def finish(self, out: ParsedDelta) -> None:
        """No more will come, whether or not the markup is complete."""
        self._read([*self._matcher.flush(), (END, True)], out)

    def _read(self, pieces: list[Piece], out: ParsedDelta) -> None:
        for text, is_marker in pieces:
            if text:
                self._reader.supply(text, is_marker)
                next(self._pauses, None)
        self._reader.output.move_to(out)


def make_parser(params: ParserParams) -> ReplyParser:
    """For one choice of one request."""
    reader = Reader()
    markers: list[str] = []
    if params.named:
        answer: Callable[[], Step[object]] = partial(read_named, reader, params.named)
    elif calls := REQUIRED if params.required else _CALL_FORMATS[params.tool_parser]:
        answer = partial(read_with_calls, reader, calls, {tool["name"]: tool for tool in params.tools})
        markers += filter(None, (calls.opening, *calls.other_markers))
    else:
        answer = reader.content

    if params.reasoning_parser == "openai_gptoss" or params.tool_parser == "openai":
        markers += HARMONY_MARKERS
        steps: list[Step[object]] = [read_harmony(reader, params.reasoning, answer, calls=bool(params.tool_parser))]
    elif params.reasoning_parser and params.reasoning != REASONING_ENDED:
        (opening,), closing = MARKERS[params.reasoning_parser].opening, MARKERS[params.reasoning_parser].closing
        markers += (opening, closing)
        steps = [read_thinking(reader, opening, closing, params), answer()]
    else:
        steps = [answer()]
    return ReplyParser(MarkerMatcher(markers, params.vocabulary, params.skip_special_tokens), reader, steps)
