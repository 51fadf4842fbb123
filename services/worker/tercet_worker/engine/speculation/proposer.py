"""What makes guesses, and how well they have done."""

from abc import ABC, abstractmethod
from collections import abc

from tercet_worker.engine.sequence import Sequence
from tercet_worker.engine.speculation.costs import AttentionCost


class Track:
    """One sequence's last guesses, and its record."""

    def __init__(self, hits: float = 0) -> None:
        self.place = 0  # of the first of `guesses`
        self.guesses: abc.Sequence[int] = ()
        self.hits, self.misses = hits, 0.0

    @property
    def chance(self) -> float:
        """That a guess is right, given that those before it are."""
        return (self.hits + 1) / (self.hits + self.misses + 3)

    def review(self, sequence: Sequence) -> int:
        """Count the guesses that the sequence has caught up with, whether a step checked them or not. Returns how many
        were right. A miss halves the weight of all that came before."""
        came = sequence.token_ids[self.place : self.place + len(self.guesses)]
        right = next((n for n, token_id in enumerate(came) if token_id != self.guesses[n]), len(came))
        self.hits += right
        if right < len(came):
            self.hits, self.misses = self.hits / 2, self.misses / 2 + 1
        self.guesses = ()
        return right


class Proposer(ABC):
    cost: float = 0.0
    """Of making one guess, in steps of the model."""
    attention = AttentionCost()
    """What a long context adds to that."""

    @abstractmethod
    def chance(self, sequence: Sequence) -> float:
        """That the next guess would be right. This is cheap, and is asked at most steps."""

    @abstractmethod
    def guess(self, wanted: dict[Sequence, int]) -> list[abc.Sequence[int]]:
        """Up to that many tokens for each. `chance` has been asked since its last token, and its blocks have room."""
