"""What proposes draft tokens, and the record of how many were right."""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import replace

from tercet_worker.engine.messages import Request
from tercet_worker.engine.sequence import Sequence
from tercet_worker.engine.speculation.costs import AttentionCost

_PRIOR_HITS, _FIRST_RETRY_TOKENS = 6, 16


class DraftState:
    """One sequence's last draft tokens, and its record."""

    def __init__(self, hits: float = 0) -> None:
        self.start = 0  # the position of the first draft token
        self.token_ids: abc.Sequence[int] = ()
        self.hits, self.misses = hits, 0.0

    @property
    def acceptance_rate(self) -> float:
        """The chance that a draft token is right, given that those before it are."""
        return (self.hits + 1) / (self.hits + self.misses + 3)

    def score(self, sequence: Sequence) -> int:
        """Compare the draft with the tokens sampled since, whether or not a step verified it, and return how many were
        right. A miss halves the weight of all that came before."""
        sampled = sequence.token_ids[self.start : self.start + len(self.token_ids)]
        num_right = next((n for n, token_id in enumerate(sampled) if token_id != self.token_ids[n]), len(sampled))
        self.hits += num_right
        if num_right < len(sampled):
            self.hits, self.misses = self.hits / 2, self.misses / 2 + 1
        self.token_ids = ()
        return num_right


class ModelDraftState(DraftState):
    """Where a draft takes time to make, so that none is made while speculation has backed off."""

    def __init__(self, request: Request) -> None:
        """Drafts are drawn with the request's own settings and random numbers, so they often match even when it
        samples. A guide cannot take tokens back, so it has no say in them."""
        super().__init__(_PRIOR_HITS)
        sampling = replace(request.sampling, logprobs=None, prompt_logprobs=None)
        self.request = replace(request, adapter=None, guide=None, sampling=sampling)
        self._retry_after = _FIRST_RETRY_TOKENS

    def updated_rate(self, sequence: Sequence) -> float:
        length = len(sequence.token_ids)
        if self.token_ids and length > self.start:
            if self.score(sequence) and self.hits > _PRIOR_HITS:  # or a few runs of bad luck would end it for good
                self._retry_after = _FIRST_RETRY_TOKENS
        elif self.start and length > self.start + self._retry_after:  # only a draft shows whether it pays again
            self.hits, self.misses, self.start = _PRIOR_HITS, 0, length
            self._retry_after *= 2
        return self.acceptance_rate


class Proposer(ABC):
    cost: float = 0.0
    """Of proposing one token, in steps of the target model."""
    attention = AttentionCost()
    """What a long context adds to that."""

    @abstractmethod
    def acceptance_rate(self, sequence: Sequence) -> float:
        """The chance that its next draft token would be right. This is cheap, and is asked at most steps."""

    @abstractmethod
    def propose(self, wanted: dict[Sequence, int]) -> list[abc.Sequence[int]]:
        """Up to that many tokens for each. It has slots for them, and its acceptance rate was asked in this step."""
