"""What `--tool-call-parser` and `--reasoning-parser` make of a model's own format."""

import json
import logging
from collections.abc import Sequence

from tercet.replies import named
from tercet.replies.parser import parse_reply
from tercet.replies.reply import Call
from tercet.replies.writer import write_calls
from tercet.v1.reply_format_pb2 import CallFormat, ReplyFormat

_log = logging.getLogger(__name__)
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
_ARGUMENTS = {"city": "Oslo", "days": 2}
_DISAGREE = "%s %s is not the format that the model's own prompts show, and is used instead; remove the flag if %s."


def with_names(own: ReplyFormat, tool_parser: str | None, reasoning_parser: str | None) -> ReplyFormat:
    """Where a name agrees with the model's format, the model's is kept, since it has the exact spelling."""
    result = ReplyFormat()
    result.CopyFrom(own)
    if tool_parser:
        _name_calls(result, tool_parser)
    if reasoning_parser:
        _name_reasoning(result, reasoning_parser)
    return result


def reads(family: ReplyFormat, call_format: CallFormat) -> bool:
    """Whether a call that is written in `call_format` is read rightly, and wholly, as one of `family`."""
    text = write_calls(call_format, [Call("weather", json.dumps(_ARGUMENTS))])
    reply = parse_reply(family, text, tools=[{"name": "weather", "parameters": _PARAMETERS}])
    return not reply.content.strip() and same_calls(reply.calls, [("weather", _ARGUMENTS)])


def same_calls(calls: Sequence[Call], expected: Sequence[tuple[str, object]]) -> bool:
    try:
        return [(name, json.loads(arguments)) for name, arguments in calls] == list(expected)
    except ValueError:
        return False


def add_spellings(reply_format: ReplyFormat, family: ReplyFormat) -> None:
    """A template shows one way of writing calls, where its model may have several."""
    if len(family.calls) > 1:
        reply_format.calls.extend([spelling for spelling in family.calls if spelling not in reply_format.calls])
    if family.HasField("preamble"):
        reply_format.preamble.CopyFrom(family.preamble)


def _name_calls(result: ReplyFormat, name: str) -> None:
    if (family := named.TOOL_PARSERS.get(name)) is None:
        if result.built_in:
            _log.warning("--tool-call-parser %s has no effect: that format is read from the chat template alone.", name)
        return
    if not result.built_in:
        if reads(family, result.calls[0]):
            add_spellings(result, family)
            return
        _log.warning(_DISAGREE, "--tool-call-parser", name, "calls come back as text")
    for field in ("calls", "preamble", "built_in"):
        result.ClearField(field)
    result.MergeFrom(family)


def _name_reasoning(result: ReplyFormat, name: str) -> None:
    shown = result.HasField("reasoning")
    if (family := named.REASONING_PARSERS.get(name)) is None:
        if not shown:
            _log.warning("--reasoning-parser %s has no effect: that format is read from the chat template alone.", name)
        return
    if shown and family.reasoning.closing.strip() in result.reasoning.closing:
        result.reasoning.always |= family.reasoning.always
    else:
        if shown:
            _log.warning(_DISAGREE, "--reasoning-parser", name, "reasoning comes back as the answer")
        result.reasoning.CopyFrom(family.reasoning)
    if family.HasField("content") and not result.HasField("content"):
        result.content.CopyFrom(family.content)
        if not result.HasField("preamble"):
            result.preamble.CopyFrom(family.preamble)
