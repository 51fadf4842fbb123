"""Finds how a template writes a call's arguments."""

import re
from collections.abc import Callable
from typing import Any

from tercet.replies.writer import JSON_TYPES, fill
from tercet.v1 import reply_format_pb2 as pb
from tercet_render.derivation.alignment import split_repetition
from tercet_render.derivation.samples import ARGUMENTS, with_placeholders

ONE_ARGUMENT = {"qza": ARGUMENTS["qza"]}

_JSON = re.compile(r'\{\s*"qza"\s*:\s*"Qzone"\s*\}')
_PYTHON = re.compile(r"""\(\s*qza\s*=\s*(['"])Qzone\1\s*\)""")
_BARE_KEYS = re.compile(r"\{\s*qza\s*:\s*(\S+)Qzone\1\s*\}")
# Templates print a dict as Python does, or put a string into JSON again, when they expect the other.
_MISTAKEN = re.compile(r"""\{\s*('qza'|\\"qza\\")""")

Write = Callable[[dict[str, Any]], str | None]
"""Has the template write one call with these arguments."""


def derive_arguments(sample: str, write: Write) -> tuple[pb.CallFormat, re.Pattern[str]] | None:
    """From a call with ONE_ARGUMENT: a format with only its syntax set, and what matches the whole of that argument."""
    if _JSON.search(sample):
        return pb.CallFormat(syntax=pb.ARGUMENT_SYNTAX_JSON), _JSON
    if _PYTHON.search(sample):
        return pb.CallFormat(syntax=pb.ARGUMENT_SYNTAX_PYTHON), _PYTHON
    if found := _BARE_KEYS.search(sample):
        return pb.CallFormat(syntax=pb.ARGUMENT_SYNTAX_BARE_KEYS, string_delimiter=found[1]), _BARE_KEYS
    if _MISTAKEN.search(sample) or "qza" not in sample or (tags := _tags(write)) is None:
        return None
    whole = fill(tags.opening + ONE_ARGUMENT["qza"] + tags.closing, key="qza", type=tags.type_names.get("string"))
    return pb.CallFormat(syntax=pb.ARGUMENT_SYNTAX_TAGGED, tagged=tags), re.compile(re.escape(whole))


def _tags(write: Write) -> pb.TaggedArguments | None:
    pair = write({key: ARGUMENTS[key] for key in ("qza", "qzb")}) or ""
    pieces = re.split("Qzone|Qztwo", re.sub("qza|qzb", "{key}", with_placeholders(pair)))
    if len(pieces) != 3 or "{key}" not in (found := split_repetition(*pieces)).opening:
        return None
    tags = pb.TaggedArguments(opening=found.opening, closing=found.closing, separator=found.separator)
    sample = write(ARGUMENTS) or ""
    _find_types(tags, sample, write)

    def opening(key: str, kind: str) -> str:
        return re.escape(fill(tags.opening, key=key, type=tags.type_names.get(kind)))

    if item := re.search(opening("qze", "array") + r"\s*" + opening("QZ", "string").replace("QZ", r"(\w+)"), sample):
        tags.item_key = item[1]
    awkward = opening("qzh", "string") + f"(.+){re.escape(ARGUMENTS['qzh'])}(.+?)"
    if wrapped := re.search(awkward + re.escape(fill(tags.closing, key="qzh")), sample):
        tags.verbatim.opening, tags.verbatim.closing = wrapped.groups()
    return tags


def _find_types(tags: pb.TaggedArguments, sample: str, write: Write) -> None:
    """A word of the opening names the type if a number has another in its place."""
    if fill(tags.opening, key="qzc") in sample:
        return
    for word in re.finditer(r"(?<![{\w])\w+", tags.opening):
        opening = tags.opening[: word.start()] + "{type}" + tags.opening[word.end() :]
        if _type_name(opening, "qzc", sample):
            tags.opening = opening
            # Null is apart, since some templates refuse it.
            sample += write({"qzn": None}) or ""
            for key, value in (ARGUMENTS | {"qzn": None}).items():
                if name := _type_name(opening, key, sample):
                    tags.type_names[JSON_TYPES[type(value)]] = name
            return


def _type_name(opening: str, key: str, sample: str) -> str | None:
    found = re.search(re.escape(fill(opening, key=key, type="QZ")).replace("QZ", r"(\w+)"), sample)
    return found[1] if found else None
