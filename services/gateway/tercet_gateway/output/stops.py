"""Finds stop strings in text that arrives in pieces, with the same result however it is cut."""

from collections.abc import Sequence


class StopMatcher:
    """The stop string that ends first wins, and the longest of those that end together."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._tail = ""  # the longest ending of the text that may yet become a stop string
        self.matched: str | None = None

    def feed(self, text: str, *, armed: bool = True) -> str:
        """Return the text that is now safe to show. A stop string that ends in unarmed text does not count."""
        seen, window = len(self._tail), self._tail + text
        shown = seen if self._include_stop else 0  # a stop string that will be shown need not be held back
        if armed:
            starts = [(window.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops]
            if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                end, start, self.matched = min(found)
                self._tail = ""
                return window[shown : end if self._include_stop else start]
        cut = min((_partial_match(window, stop) for stop in self._stops), default=len(window))
        self._tail = window[cut:]
        return window[shown:] if self._include_stop else window[:cut]

    def match_marker(self, marker: str) -> None:
        """A parser takes markers out of the text, so one counts only where it is a whole stop string."""
        if self.matched is None and marker in self._stops:
            self.matched = marker

    def flush(self) -> str:
        """What was held back, once it is known that no more text will come."""
        tail, self._tail = self._tail, ""
        return "" if self._include_stop else tail


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts, or the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
