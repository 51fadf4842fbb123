"""Reasoning that comes before the answer, between two markers."""

import re

from tercet.v1.render_pb2 import REASONING_OPEN
from tercet_gateway.output.parsers.base import ParserParams
from tercet_gateway.output.parsers.reader import Reader, Step

_NEWLINES = re.compile(r"\n*")


def stream_reasoning(reader: Reader) -> Step[None]:
    """What is pending and all up to END, less the newlines at either end."""
    yield from reader.run(_NEWLINES)
    yield from reader.trimmed(reader.output.add_reasoning, "\n")


def read_thinking(reader: Reader, opening: str, closing: str, params: ParserParams) -> Step[None]:
    """If there is no reasoning, the whitespace that was read stays pending, as part of the answer."""
    state = params.reasoning
    reader.set_reasoning(state == REASONING_OPEN)
    if (yield from reader.expect(opening)):
        reader.accept()
    elif state != REASONING_OPEN:
        return
    reader.set_reasoning(True)
    with reader.fenced((closing,)):
        yield from stream_reasoning(reader)
    yield from reader.take(closing)
    reader.set_reasoning(False)
    if params.constrained:
        yield from reader.run(_NEWLINES)
    else:
        yield from reader.look()
    reader.accept()
