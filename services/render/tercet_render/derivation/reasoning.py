"""Finds how a template marks reasoning: by having it write some, or else by the markers that it names."""

import re

from tercet.replies import named
from tercet.v1.reply_format_pb2 import ReasoningFormat
from tercet_render.derivation.alignment import TAG, common_prefix
from tercet_render.derivation.samples import REASONING

_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_ABOUT_THINKING = re.compile(r"""<[^<>\s'"]*(?:think|thought|reason|inner)[^<>\s'"]*>""", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]{3,}")
_OPPOSITES = {"start": "end", "begin": "end", "START": "END", "BEGIN": "END", "prefix": "suffix"}


def from_rendering(reasoned: str, plain: str, header: str, generation_prompt: str) -> ReasoningFormat | None:
    """`reasoned` and `plain` are the same turn with and without reasoning, each up to its first other probe value."""
    before, found, after = reasoned.partition(REASONING)
    if not found or not after.strip():
        return None
    first = _first_marker(after, before)
    rest = plain[len(common_prefix(header, plain)) :]
    # If the template writes the markers even around nothing, `plain` does not show where they end.
    closing = after.removesuffix(rest) if first.strip() not in rest and after.endswith(rest) else first

    opening = before[len(common_prefix(header, before)) :].lstrip("\n")
    if not opening.strip():
        opening = _last_marker(before, closing) or generation_prompt.removeprefix(header)
    return ReasoningFormat(opening=opening, closing=closing) if opening.strip() and closing.strip() else None


def _first_marker(text: str, earlier: str) -> str:
    """With the space around it. It is a word between two tags if `earlier` opened with that word."""
    if not (found := re.match(rf"\s*(?:{TAG.pattern})", text)):
        return text
    word = re.match(rf"\w+(?:{TAG.pattern})", text[found.end() :])
    end = found.end() + (word.end() if word and earlier.rstrip().endswith(word[0]) else 0)
    return text[: len(text) - len(text[end:].lstrip())]


def _last_marker(text: str, closing: str) -> str:
    """The end of `text`, if it is the marker that `closing` closes."""
    tag = f"(?:{TAG.pattern})"
    shape = rf"{tag}\w+{tag}" if re.fullmatch(rf"{tag}\w+{tag}", closing.strip()) else tag
    found = re.search(rf"{shape}\s*\Z", text)
    return found[0] if found and set(_WORD.findall(found[0])) & set(_WORD.findall(closing)) else ""


def from_source(source: str, generation_prompt: str) -> ReasoningFormat | None:
    """For a template that leaves reasoning out of every turn, but strips it, opens it or asks for it."""
    source = _COMMENT.sub("", source)
    known = [(each.reasoning.opening, each.reasoning.closing) for each in named.REASONING_PARSERS.values()]
    pairs = [pair for pair in known if pair[0] in source or pair[1] in source]
    tags = dict.fromkeys(_ABOUT_THINKING.findall(source))
    for tag in tags:
        closings = [tag.replace("<", "</"), tag.replace("<|", "<|/"), *(tag.replace(*w) for w in _OPPOSITES.items())]
        pairs += [(tag, closing) for closing in closings if closing != tag and closing in tags]
    if not pairs:
        return None
    opening, closing = pairs[0]
    space = re.search(re.escape(opening) + r"(\s*)\Z", generation_prompt)
    return ReasoningFormat(opening=opening + (space[1] if space else ""), closing=closing)
