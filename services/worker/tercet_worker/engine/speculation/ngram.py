"""Prompt lookup: where the last few tokens have occurred before, propose that the same ones follow."""

from collections import abc
from itertools import takewhile

from tercet_worker.engine.sequence import Sequence
from tercet_worker.engine.speculation.proposer import DraftState, Proposer

_NOT_A_TOKEN = chr(0x10FFFF)  # a row of an image or of embeddings


class _NgramState(DraftState):
    text = ""  # a character for each token, so that the search is `str.rfind`
    source = 0  # where the draft was copied from


class NgramProposer(Proposer):
    """It costs almost nothing, so it drafts even when no step will verify, and learns when that would pay."""

    def __init__(self, min_ngram: int, max_ngram: int, max_draft_tokens: int) -> None:
        self._min_ngram, self._max_ngram, self._max_draft_tokens = min_ngram, max_ngram, max_draft_tokens

    def acceptance_rate(self, sequence: Sequence) -> float:
        state = sequence.draft_state = sequence.draft_state or _NgramState()
        if (length := len(token_ids := sequence.token_ids)) > state.start:
            all_matched = state.score(sequence) == length - state.start
            state.text += "".join([chr(new) if new >= 0 else _NOT_A_TOKEN for new in token_ids[len(state.text) :]])
            state.source = state.source + length - state.start if all_matched else self._find(state.text)
            state.start = length
            if state.source:  # a match near the end is a repetition, and goes round again
                period = length - state.source
                copied = (token_ids[state.source + n % period] for n in range(self._max_draft_tokens + 1))
                state.token_ids = list(takewhile((0).__le__, copied))
        return state.acceptance_rate if state.token_ids else 0.0

    def propose(self, wanted: dict[Sequence, int]) -> list[abc.Sequence[int]]:
        return [sequence.draft_state.token_ids[:count] for sequence, count in wanted.items()]

    def _find(self, text: str) -> int:
        """What follows the latest of the longest matches; 0 if there is none."""
        source, end = 0, len(text) - 1
        for size in range(self._min_ngram, min(self._max_ngram, end) + 1):
            if (found := text.rfind(text[-size:], 0, end)) < 0:
                break
            source = end = found + size
        return source
