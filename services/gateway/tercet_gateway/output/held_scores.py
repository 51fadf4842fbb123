"""Pairs text with the logprobs of the tokens that spell it, among tokens that are markup or are still held back."""

from collections.abc import Sequence

from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.output.choice import TextRules

_UNSEEN = b"\xff"  # is in no text


class HeldScores:
    def __init__(self, rules: TextRules) -> None:
        self._spellings = rules.vocabulary.token_bytes
        self._skipped = rules.vocabulary.special_ids if rules.skip_special_tokens else frozenset()
        self._bytes = b""
        self._tokens: list[tuple[int, int, TokenLogprobs]] = []  # with where each starts and ends in `_bytes`

    def add(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> None:
        for token_id, scores in zip(token_ids, logprobs, strict=False):
            start = len(self._bytes)
            self._bytes += _UNSEEN if token_id in self._skipped else self._spellings[token_id]
            if token_id not in self._skipped:
                self._tokens.append((start, len(self._bytes), scores))

    def take(self, text: str) -> list[TokenLogprobs]:
        """Those of the tokens that overlap `text`, which has just been let go. What came before it was markup."""
        if not self._bytes:  # as in every request that wants no logprobs
            return []
        wanted = text.encode()
        if (start := 0 if self._bytes.startswith(wanted) else self._bytes.rfind(wanted)) < 0:
            start, wanted = 0, self._bytes  # it has a broken character, or a skipped token within it
        end = start + len(wanted)
        taken = [scores for first, last, scores in self._tokens if first < end and last > start]
        self._bytes = self._bytes[end:]
        self._tokens = [(first - end, last - end, scores) for first, last, scores in self._tokens if first >= end]
        return taken

    def clear(self) -> None:
        self._bytes, self._tokens = b"", []
