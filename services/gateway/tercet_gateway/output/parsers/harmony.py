"""gpt-oss replies: a run of messages, each with a header that says what its body is."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, Reasoning
from tercet_gateway.output.parsers.answer import read_sole_call
from tercet_gateway.output.parsers.reader import END, Reader, Step
from tercet_gateway.output.parsers.thinking import stream_reasoning

_CLOSINGS = ("<|end|>", "<|call|>", "<|return|>")
# A header ends the body before it, even if the model left that unclosed.
_AFTER_BODY = (*_CLOSINGS, "<|start|>", "<|channel|>")
HARMONY_MARKERS = (*_AFTER_BODY, "<|constrain|>", "<|message|>")

_WORD = re.compile(r"[\w.:/=-]*")
_FUNCTIONS = "functions."


@dataclass(slots=True)
class _Header:
    channel: str = ""
    recipient: str = ""


def _read_header(reader: Reader) -> Step[_Header | None]:
    header, content_type = _Header(), ""
    if (yield from reader.expect("<|start|>")) and (yield from reader.word(_WORD)) != "assistant":
        return None
    while not (yield from reader.expect("<|message|>")):
        if (yield from reader.take("<|channel|>")):
            # Waiting for the word's end would leave its token out of the reasoning. No other channel starts so.
            reader.set_reasoning((yield from reader.look()) == "a")
            header.channel = yield from reader.word(_WORD)
        elif (yield from reader.take("<|constrain|>")):
            yield from reader.look()
            yield from reader.run(_WORD)
        elif not (header.channel or header.recipient) and (yield from reader.peek()) != "t":
            return None
        elif (word := (yield from reader.word(_WORD))).startswith("to=") and not header.recipient:
            header.recipient = word.removeprefix("to=")
        elif word and not content_type and (header.channel or header.recipient):
            content_type = word
        else:
            return None
    return header


def _read_body(reader: Reader, header: _Header, answer: Callable[[], Step[object]], calls: bool) -> Step[bool]:
    """Says whether the message was understood. If not, it has become content, header and all."""
    reader.set_reasoning(header.channel == "analysis" and not header.recipient)
    if header.recipient:
        name = header.recipient.removeprefix(_FUNCTIONS)
        if calls and name and name != header.recipient:
            yield from read_sole_call(reader, name)
            return True
    elif header.channel in ("analysis", "commentary", "final", ""):
        reader.accept()
        if header.channel == "analysis":
            yield from stream_reasoning(reader)
        elif header.channel == "commentary":
            yield from reader.content()
        else:
            yield from answer()
        return True
    yield from reader.content()
    return False


def read_harmony(
    reader: Reader, state: Reasoning.ValueType, answer: Callable[[], Step[object]], calls: bool
) -> Step[None]:
    """`answer` reads a body on the final channel. Without `calls`, a message to a function is content."""
    header = {REASONING_OPEN: _Header("analysis"), REASONING_ENDED: _Header("final")}.get(state)
    while True:
        header = header or (yield from _read_header(reader))
        with reader.fenced(_AFTER_BODY):
            if header is not None:
                understood = yield from _read_body(reader, header, answer, calls)
            else:
                reader.set_reasoning(False)
                understood = reader.is_blank()  # the model has left the header out
                yield from answer() if understood else reader.content()
        if (yield from reader.peek()) in _CLOSINGS:
            reader.advance()
        if understood:
            reader.accept()
        reader.give_back()
        reader.set_reasoning(False)
        if (yield from reader.look()) == END:
            return
        header = None
