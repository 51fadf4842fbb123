"""Prompt lookup: where the last few tokens have occurred before, guess that the same ones follow."""

from collections import abc
from itertools import takewhile

from tercet_worker.engine.sequence import Sequence
from tercet_worker.engine.speculation.proposer import Proposer, Track

_NOT_A_TOKEN = chr(0x10FFFF)  # a row of an image or of embeddings


class _LookupTrack(Track):
    text = ""  # a character for each token, so that the search is `str.rfind`
    source = 0  # where the guesses were copied from


class NgramProposer(Proposer):
    """It costs almost nothing, so it guesses even when no step will check, and learns when that would pay."""

    def __init__(self, shortest: int, longest: int, most: int) -> None:
        self._shortest, self._longest, self._most = shortest, longest, most

    def chance(self, sequence: Sequence) -> float:
        track = sequence.track = sequence.track or _LookupTrack()
        if (length := len(token_ids := sequence.token_ids)) > track.place:
            on_course = track.review(sequence) == length - track.place
            track.text += "".join([chr(new) if new >= 0 else _NOT_A_TOKEN for new in token_ids[len(track.text) :]])
            track.source = track.source + length - track.place if on_course else self._find(track.text)
            track.place = length
            if track.source:  # a match near the end is a repetition, and goes round again
                copied = (token_ids[track.source + n % (length - track.source)] for n in range(self._most + 1))
                track.guesses = list(takewhile((0).__le__, copied))
        return track.chance if track.guesses else 0.0

    def guess(self, wanted: dict[Sequence, int]) -> list[abc.Sequence[int]]:
        return [sequence.track.guesses[:count] for sequence, count in wanted.items()]

    def _find(self, text: str) -> int:
        """What follows the latest of the longest matches; 0 if there is none."""
        source, end = 0, len(text) - 1
        for size in range(self._shortest, min(self._longest, end) + 1):
            if (found := text.rfind(text[-size:], 0, end)) < 0:
                break
            source = end = found + size
        return source
