"""Tells markers from text."""

import re
from collections.abc import Iterable
from functools import cache

from tercet.model.vocabulary import Vocabulary

Piece = tuple[str, bool]  # the text, and whether it is a marker


@cache
def _pattern(markers: frozenset[str]) -> re.Pattern[str]:
    """A whole marker, or the start of one at the end of the text. No marker may contain the start of another."""
    starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
    return re.compile("|".join([*map(re.escape, markers), *(re.escape(start) + r"\Z" for start in starts)]))


class MarkerMatcher:
    """A marker that the vocabulary has is known by its id alone. Any other is found in the text."""

    def __init__(self, markers: Iterable[str], vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        wanted = frozenset(markers)
        self._by_id = {vocabulary.markers[marker]: marker for marker in wanted if marker in vocabulary.markers}
        self._spelled = wanted.difference(self._by_id.values())
        self._pattern = _pattern(self._spelled) if self._spelled else None
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._held = ""

    def feed(self, token_id: int | None, text: str) -> list[Piece]:
        if token_id is not None:
            # The text may also begin with the remains of a broken character.
            if (marker := self._by_id.get(token_id)) and text.endswith(marker):
                return [*self.feed(None, text.removesuffix(marker)), *self.flush(), (marker, True)]
            if token_id in self._skipped:
                return []
        if self._pattern is None:
            return [(text, False)]
        text, self._held = self._held + text, ""
        pieces, start = [], 0
        while found := self._pattern.search(text, start):
            pieces.append((text[start : found.start()], False))
            if found[0] in self._spelled:
                pieces.append((found[0], True))
            else:
                self._held = found[0]
            start = found.end()
        pieces.append((text[start:], False))
        return pieces

    def flush(self) -> list[Piece]:
        held, self._held = self._held, ""
        return [(held, False)]
