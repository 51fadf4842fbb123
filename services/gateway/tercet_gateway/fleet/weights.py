"""Which of a name's versions take new conversations, and which one of those a conversation gets."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping

from tercet.v1.model_pb2 import ModelCard
from tercet_gateway.fleet.spec import Weights

_log = logging.getLogger(__name__)
_UNTRACKED_S = 3600
"""For this long after a name gets versions, conversations from before then are expected to come back."""


class VersionWeights:
    """New weights take over only once a version that they favour is ready, at this gateway and at the others."""

    def __init__(self, cards: Callable[[], Mapping[str, ModelCard]], is_ready: Callable[[str], bool]) -> None:
        self._cards, self._is_ready = cards, is_ready
        self.known_everywhere: Collection[str] | None = None  # the versions that all gateways have, if there are others
        self._wanted: Mapping[str, Weights] = {}  # by name
        self._previous: dict[str, Weights] = {}  # likewise, the versions that were open before a change
        self._alone_until: dict[str, float] = {}  # by served name, when it became one of several versions
        self._warnings: set[str] = set()

    def change(self, wanted: Mapping[str, Weights], running: Collection[str]) -> None:
        """`running` are the served names that have taken requests so far."""
        for name, weights in wanted.items():
            if weights == (before := self._wanted.get(name)):
                continue
            if before:
                self._previous[name] = self.open(name, before)
            elif name in running:
                self._previous[name], self._alone_until[name] = {name: 1}, time.monotonic()
            shares = (f"{version} {weight / sum(weights.values()):.1%}" for version, weight in weights.items())
            _log.info("New conversations with %s are to go to %s", name, ", ".join(shares))
        self._wanted = wanted
        self._forget_previous()

    def open(self, name: str, weights: Weights) -> Weights:
        """Of these versions of the name, those that take new conversations. With none ready, the heaviest."""
        if len(weights) == 1:
            return weights
        ready, previous = self._ready(weights), self._previous.get(name, {})
        return (
            self._everywhere(ready)
            or {one: weight for one, weight in previous.items() if one in weights and self._is_ready(one)}
            or ready
            or {heaviest_first(weights)[0]: 1}
        )

    def was_lately_alone(self, name: str) -> bool:
        """Then it has answered conversations that nobody remembers, since that begins only with a name's weights."""
        return name in self._alone_until and time.monotonic() - self._alone_until[name] < _UNTRACKED_S

    def review(self) -> None:
        """Warns of what only the services can show, once for as long as it holds."""
        self._forget_previous()
        cards, warnings = self._cards() if self._wanted else {}, set()
        for name, weights in self._wanted.items():
            if (unknown := weights.keys() - cards) != weights.keys():  # or else the whole model is still starting
                warnings |= {f"No service is named {one} yet, so it gets no requests" for one in unknown}
            if self._is_pooling(weights) and sum(map(bool, weights.values())) > 1:
                warnings.add(f"{name} is a pooling model, which is never split: its heaviest version takes all")
        for warning in warnings - self._warnings:
            _log.warning("%s", warning)
        self._warnings = warnings

    def _forget_previous(self) -> None:
        for name in list(self._previous):
            if name not in self._wanted or self._everywhere(self._ready(self._wanted[name])):
                del self._previous[name]

    def _ready(self, weights: Weights) -> Weights:
        """Vectors or scores of two versions cannot be compared, so a pooling model has only its heaviest."""
        weighted = heaviest_first(weights)[:1] if self._is_pooling(weights) else weights
        return {one: weights[one] for one in weighted if weights[one] and self._is_ready(one)}

    def _everywhere(self, weights: Weights) -> Weights:
        known = self.known_everywhere
        return weights if known is None else {one: weight for one, weight in weights.items() if one in known}

    def _is_pooling(self, weights: Weights) -> bool:
        cards = self._cards()
        return any(cards[version].HasField("pooling") for version in weights if version in cards)


def heaviest_first(weights: Weights) -> list[str]:
    return sorted(weights, key=lambda version: -weights[version])


def draw(weights: Weights, opening: bytes) -> str:
    """By weighted rendezvous hashing. So every gateway gives one opening the same version, a request that is sent
    again gets the same answer, and raising a weight moves openings only towards that version."""

    def score(version: str) -> float:
        bits = int.from_bytes(hashlib.blake2b(opening + version.encode(), digest_size=6).digest())
        return weights[version] / -math.log((bits + 0.5) / (1 << 48))

    return max(weights, key=score)
