"""Finds how a model writes calls when its template renders none, but tells it how or lists the tools for it."""

import re
from collections.abc import Container

from tercet.replies import named
from tercet.replies.writer import PLACEHOLDER
from tercet.v1 import reply_format_pb2 as pb
from tercet_render.derivation.alignment import TAG
from tercet_render.derivation.samples import NAMES

_CALL_MARKER = re.compile(r"<(?!\|?/)[^<>\s]*(?:call|action)(?![^<>\s]*end)[^<>\s]*>|\[[A-Z_]*CALLS?\]", re.IGNORECASE)
_PYTHON_EXAMPLE = re.compile(r"\[\w+\(\w+ ?=|python list of function calls", re.IGNORECASE)
_JSON_EXAMPLE = re.compile(r'\{\s*"name"\s*:[^{}\n]*?,\s*"(arguments|parameters)"\s*:')
_LIST = re.compile(r"\b(?:JSON (?:list|array)|(?:list|array) of JSON)", re.IGNORECASE)


def from_instructions(prompt: str, plain_prompt: str) -> list[pb.CallFormat]:
    """From a prompt with tools and the same without. Empty if it does not say."""
    markers = [marker for marker in _CALL_MARKER.findall(prompt) if marker not in plain_prompt]
    spelled_out = [
        family
        for family in named.TOOL_PARSERS.values()
        if len(tags := _tags(family.calls[0])) > 2 and all(tag in prompt for tag in tags)
    ]
    if spelled_out:
        return list(spelled_out[0].calls)
    if _PYTHON_EXAMPLE.search(prompt) and not _PYTHON_EXAMPLE.search(plain_prompt):
        return list(named.TOOL_PARSERS["pythonic"].calls)
    example = next((found for found in _JSON_EXAMPLE.finditer(prompt) if not any(n in found[0] for n in NAMES)), None)
    key = example[1] if example else "arguments"
    if not markers:
        return [named.json_objects("", key=key)] if example else []

    marker = markers[-1]
    closing = next((end for end in (marker.replace("<", "</"), marker.replace("<|", "<|/")) if end in prompt), "")
    closing = "" if closing == marker else closing
    # Told to write a token with bars in it, Granite 3.1 spells it without them.
    spellings = dict.fromkeys([(marker, closing), (marker.replace("|", ""), closing.replace("|", ""))])
    if _LIST.search(prompt) or re.search(re.escape(marker) + r"\s*\[", prompt):
        return [named.json_list(*pair, key=key) for pair in spellings]
    return [named.json_objects(start + "\n", end and "\n" + end, key=key) for start, end in spellings]


def from_vocabulary(markers: Container[str]) -> list[pb.CallFormat]:
    """A known format all of whose tags are tokens, for a template that lists tools and says no more."""
    for family in named.TOOL_PARSERS.values():
        if (tags := _tags(family.calls[0])) and all(tag in markers for tag in tags):
            return list(family.calls)
    return []


def _tags(calls: pb.CallFormat) -> set[str]:
    """Each as far as its first placeholder."""
    around = (calls.section_opening, calls.opening, calls.closing, calls.section_closing)
    return {PLACEHOLDER.split(tag)[0] for tag in TAG.findall("".join([*around, calls.tagged.opening]))}
