"""Which version takes new requests, where the workers, renders or adapters of one served name differ.

It is the one that most services have, so a rollout never leaves less than half of them at work. A tie goes to the one
that has been chosen last, so a service that crashes and returns does not swing the choice back and forth. Gateways tell
each other of that choice through the workers.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tercet.v1.worker_pb2 import ActiveVersion, Adapter
from tercet_gateway.fleet.model import Model, pairing_key
from tercet_gateway.fleet.render_link import RenderInfo
from tercet_gateway.fleet.worker_state import Worker, WorkerState

_log = logging.getLogger(__name__)


class VersionTracker:
    def __init__(self, announce: Callable[[Mapping[str, ActiveVersion]], None]) -> None:
        self._announce = announce
        # By subject, a term and a fingerprint. The term is 0 until there has been a second version to choose from.
        self._active: dict[str, tuple[int, str]] = {}

    def choose(self, subject: str, fingerprints: Iterable[str]) -> str:
        """From the fingerprints of all the services that take requests, of which there must be one."""
        counts, (term, active) = Counter(fingerprints), self._active.get(subject, (0, ""))
        chosen = self.preferred(subject, counts)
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

    def preferred(self, subject: str, counts: Mapping[str, int]) -> str:
        """As `choose`, among only some of the services, and so with no effect on later choices."""
        _, active = self._active.get(subject, (0, ""))
        return max(counts, key=lambda fingerprint: (counts[fingerprint], fingerprint == active, fingerprint))

    def update(self, reported: Mapping[str, ActiveVersion]) -> None:
        for subject, version in reported.items():
            self._active[subject] = max(self._active.get(subject, (0, "")), (version.term, version.fingerprint))

    def announced(self) -> dict[str, ActiveVersion]:
        """All that a worker which has just joined must be told."""
        return {
            subject: ActiveVersion(fingerprint=fingerprint, term=term)
            for subject, (term, fingerprint) in self._active.items()
            if term
        }


class VersionSelector:
    """Pairs renders with workers, and narrows each of them, and each adapter, to the version that is in use."""

    def __init__(
        self,
        renders: Callable[[], Sequence[RenderInfo]],
        workers: Callable[[], Sequence[WorkerState]],
        versions: VersionTracker,
    ) -> None:
        """`renders` gives those that are up. `workers` gives the lost ones too."""
        self._renders, self._workers, self._versions = renders, workers, versions
        self._last_seen: object = None  # all that the last choice of adapters went by

    def model(self, name: str, needs_worker: bool) -> Model | None:
        renders, workers = self._paired(name)
        if active := self._active(name, workers):
            workers = [worker for worker in workers if worker.pairing_key == active.pairing_key]
            renders = [render for render in renders if pairing_key(render.description.model) == active.pairing_key]
        elif needs_worker or not renders:
            return None
        version = self._versions.choose(f"Renders of {name}", (render.version for render in renders))
        lengths = [*(one.description.model.context_len for one in renders), *(one.context_len for one in workers)]
        render = next(render for render in renders if render.version == version)
        return Model(render.description.model.names[0], name, min(lengths), *render)

    def worker_version(self, name: str) -> str | None:
        return active.version if (active := self.active_worker(name)) else None

    def active_worker(self, name: str) -> WorkerState | None:
        return self._active(name, self._paired(name)[1])

    def of_one_version(self, name: str, eligible: list[Worker]) -> list[Worker]:
        """The version in use, unless it cannot serve this request: it may lack its adapter, say."""
        if len(counts := Counter(worker.version for worker in eligible)) <= 1:
            return eligible
        if (version := self.worker_version(name)) not in counts:
            version = self._versions.preferred(f"Workers of {name}", counts)
        return [worker for worker in eligible if worker.version == version]

    def adapters(self) -> dict[str, dict[str, Adapter]]:
        """By name, and then by the base models that have it."""
        names = dict.fromkeys(name for worker in self._workers() for name in worker.adapters_by_name)
        return {name: found for name in names if (found := self.adapter(name))}

    def review_adapters(self) -> None:
        """Chooses their versions if anything has changed. The work grows with adapters times workers."""
        workers = self._workers()
        in_use = {name: self.worker_version(name) for name in {worker.info.model.names[0] for worker in workers}}
        seen = in_use, [(worker, worker.accepting, worker.adapters_by_name) for worker in workers]
        if seen != self._last_seen:
            self._last_seen = seen
            self.adapters()

    def adapter(self, name: str) -> dict[str, Adapter]:
        """By the base models that have it. A lost worker's stay known only while its model has no other."""
        workers, having = self._workers(), dict[str, list[WorkerState]]()
        live = {worker.names[0] for worker in workers if worker.accepting}
        for worker in workers:
            if name in worker.adapters_by_name and (worker.accepting or worker.names[0] not in live):
                having.setdefault(worker.names[0], []).append(worker)
        found = {}
        for base, own in having.items():
            offers = [worker.adapters_by_name[name] for worker in self.of_one_version(base, own)]
            digest = self._versions.choose(f"Adapter {name} of {base}", (adapter.digest for adapter in offers))
            found[base] = next(adapter for adapter in offers if adapter.digest == digest)
        return found

    def _paired(self, name: str) -> tuple[list[RenderInfo], list[WorkerState]]:
        """The model's renders, and those of its workers that take requests and go with one of them."""
        renders = [render for render in self._renders() if name in render.description.model.names]
        pairing_keys = {pairing_key(render.description.model) for render in renders}
        workers = (worker for worker in self._workers() if worker.accepting and worker.pairing_key in pairing_keys)
        return renders, [worker for worker in workers if name in worker.names]

    def _active(self, name: str, workers: Collection[WorkerState]) -> WorkerState | None:
        """Any worker of the version that takes new requests."""
        if not workers:
            return None
        version = self._versions.choose(f"Workers of {name}", (worker.version for worker in workers))
        return next(worker for worker in workers if worker.version == version)
