"""Settles a model's reply format: what its template renders, or else says, or else the built-in one."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from tercet.replies import named, overrides
from tercet.replies.parser import parse_reply
from tercet.replies.reply import Call
from tercet.replies.writer import write_calls
from tercet.runtime.settings import RenderSettings
from tercet.v1.reply_format_pb2 import CallFormat, ReplyFormat
from tercet_render.derivation import instructions
from tercet_render.derivation.arguments import ONE_ARGUMENT
from tercet_render.derivation.calls import CallSamples
from tercet_render.derivation.samples import ARGUMENTS, FUNCTIONS, NAMES, Sampler
from tercet_render.derivation.turns import Turns
from tercet_render.templates.probes import Template

_log = logging.getLogger(__name__)
_LONG_ID = "call_qz0123456789abcdefghij"


class Derived(NamedTuple):
    format: ReplyFormat
    end_markers: tuple[str, ...] = ()  # tokens that end a turn of calls, which the model's configuration may not list
    short_call_ids: bool = False


def derive_reply(
    default: Template | None,
    tool_use: Template | None,
    markers: Collection[str],
    eos: Collection[str],
    settings: RenderSettings,
) -> Derived:
    """`markers` are the vocabulary's added tokens, and `eos` those that are known to end a reply."""
    derived = Derived(named.BUILT_IN)
    if template := tool_use or default:
        derived = _from_template(template, markers, eos)
        if tool_use and default and not derived.format.HasField("reasoning"):
            plain = Turns(Sampler(default), eos).format
            if plain.HasField("reasoning"):
                derived.format.reasoning.CopyFrom(plain.reasoning)
    chosen = overrides.with_names(derived.format, settings.tool_call_parser, settings.reasoning_parser)
    if template:
        _log.info("%s", summary(chosen))
    is_mistral = "[TOOL_CALLS]" in chosen.calls[0].section_opening + chosen.calls[0].opening
    # A token that is also markup cannot end the reply.
    end_markers = tuple(token for token in derived.end_markers if token.encode() not in chosen.SerializeToString())
    return Derived(chosen, end_markers, derived.short_call_ids or is_mistral)


def summary(reply_format: ReplyFormat) -> str:
    """One line for the log."""
    example = write_calls(reply_format.calls[0], [Call("f", '{"x": 1}')])
    calls = f"Calls are read as {example!r}" + (", the built-in format" if reply_format.built_in else "")
    if not reply_format.HasField("reasoning"):
        return calls + "."
    marked = reply_format.reasoning.opening.strip() + "..." + reply_format.reasoning.closing.strip()
    return f"{calls}, and reasoning as {marked!r}."


def _from_template(template: Template, markers: Collection[str], eos: Collection[str]) -> Derived:
    sampler = Sampler(template)
    turns = Turns(sampler, eos)
    if turns.calls and _reads_back(turns, turns.calls):
        for family in named.TOOL_PARSERS["llama3_json"], named.TOOL_PARSERS["mistral"], named.HARMONY:
            if overrides.reads(family, turns.format.calls[0]):
                overrides.add_spellings(turns.format, family)
        is_token = turns.end_marker in markers
        if turns.end_marker and not is_token and not turns.format.ending:
            turns.format.ending = turns.end_marker
        long_id = sampler.calls(turns.calls.style._replace(answered=True), [ONE_ARGUMENT], ids=[_LONG_ID])
        short = long_id is None and sampler.calls(turns.calls.style._replace(answered=True), [ONE_ARGUMENT]) is not None
        return Derived(turns.format, (turns.end_marker,) if is_token else (), short)

    result = ReplyFormat(reasoning=turns.format.reasoning if turns.format.HasField("reasoning") else None)
    if turns.calls:
        _log.warning(
            "%s: Tercet cannot read back the calls that this template writes, so the model is told of a built-in "
            "format instead. If it keeps to its own, set --tool-call-parser.",
            template.source.location(None),
        )
    else:
        result.CopyFrom(turns.format)
        result.calls.extend(_described(sampler, markers))
    if not result.calls:
        result.MergeFrom(named.BUILT_IN)
    return Derived(result)


def _described(sampler: Sampler, markers: Collection[str]) -> list[CallFormat]:
    if NAMES[0] not in sampler.prompt:
        return []
    told = instructions.from_instructions(sampler.prompt, sampler.prompt_without_tools())
    return told or instructions.from_vocabulary(markers)


def _reads_back(turns: Turns, calls: CallSamples) -> bool:
    """Whether the gateway's readers find in the template's own rendering just the calls that it was given."""
    arguments = [ARGUMENTS] if turns.format.calls[0].single else [ARGUMENTS, ONE_ARGUMENT]
    text = turns.reply(calls.sampler.calls(calls.style, arguments) or "")
    reply = parse_reply(turns.format, text, tools=FUNCTIONS)
    return overrides.same_calls(reply.calls, list(zip(NAMES, arguments, strict=False)))
