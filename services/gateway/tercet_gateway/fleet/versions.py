"""Which version takes new requests, where a model's weights, its renders or an adapter run in several at once.

It is the one that most services have, so a rollout never leaves less than half of them at work. A tie goes to the one
that has been chosen last, so a service that crashes and returns does not swing the choice back and forth. Gateways tell
each other of that choice through the workers.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from tercet.v1.worker_pb2 import ActiveVersion

_log = logging.getLogger(__name__)


class Versions:
    def __init__(self, announce: Callable[[Mapping[str, ActiveVersion]], None]) -> None:
        self._announce = announce
        # By subject, a term and a fingerprint. The term is 0 until there has been a second version to choose from.
        self._active: dict[str, tuple[int, str]] = {}

    def choose(self, subject: str, fingerprints: Iterable[str]) -> str:
        """From the fingerprints of all the services that take requests, of which there must be one."""
        counts, (term, active) = Counter(fingerprints), self._active.get(subject, (0, ""))
        chosen = self.foremost(subject, counts)
        if not term and len(counts) == 1:
            self._active[subject] = 0, chosen
        elif not term or chosen != active:
            self._active[subject] = term + 1, chosen
            self._announce({subject: ActiveVersion(fingerprint=chosen, term=term + 1)})
            _log.info(
                "%s: version %.12s takes new requests, on %d of %d services",
                *(subject, chosen, counts[chosen], counts.total()),
            )
        return chosen

    def foremost(self, subject: str, counts: Mapping[str, int]) -> str:
        """As `choose`, among only some of the services, and so with no effect on later choices."""
        _, active = self._active.get(subject, (0, ""))
        return max(counts, key=lambda fingerprint: (counts[fingerprint], fingerprint == active, fingerprint))

    def hear(self, told: Mapping[str, ActiveVersion]) -> None:
        for subject, version in told.items():
            self._active[subject] = max(self._active.get(subject, (0, "")), (version.term, version.fingerprint))

    def announced(self) -> dict[str, ActiveVersion]:
        """All that a worker which has just joined must be told."""
        return {
            subject: ActiveVersion(fingerprint=fingerprint, term=term)
            for subject, (term, fingerprint) in self._active.items()
            if term
        }
