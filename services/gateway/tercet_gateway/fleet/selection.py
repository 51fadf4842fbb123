"""Pairs renders with workers, and narrows each of them, and each adapter, to the version that takes new requests."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from tercet.v1.worker_pb2 import Adapter
from tercet_gateway.fleet.model import Model, kind
from tercet_gateway.fleet.occupancy import Occupancy, Worker
from tercet_gateway.fleet.render_link import Described
from tercet_gateway.fleet.versions import Versions


class Selection:
    def __init__(
        self, renders: Callable[[], Sequence[Described]], workers: Callable[[], Sequence[Occupancy]], versions: Versions
    ) -> None:
        """`renders` gives those that are up. `workers` gives the lost ones too."""
        self._renders, self._workers, self._versions = renders, workers, versions
        self._last_seen: object = None  # all that the last choice of adapters went by

    def model(self, name: str, needs_worker: bool) -> Model | None:
        renders, workers = self._paired(name)
        if active := self._active(name, workers):
            workers = [worker for worker in workers if worker.kind == active.kind]
            renders = [render for render in renders if kind(render.description.model) == active.kind]
        elif needs_worker or not renders:
            return None
        version = self._versions.choose(f"Renders of {name}", (render.version for render in renders))
        cards = [*(render.description.model for render in renders), *(worker.info.model for worker in workers)]
        render = next(render for render in renders if render.version == version)
        return Model(render.description.model.names[0], name, min(card.context_len for card in cards), *render)

    def worker_version(self, name: str) -> str | None:
        _, workers = self._paired(name)
        return active.version if (active := self._active(name, workers)) else None

    def of_one_version(self, name: str, able: list[Worker]) -> list[Worker]:
        """The version in use, unless it cannot serve this request: it may lack its adapter, say."""
        if len(counts := Counter(worker.version for worker in able)) <= 1:
            return able
        if (version := self.worker_version(name)) not in counts:
            version = self._versions.foremost(f"Workers of {name}", counts)
        return [worker for worker in able if worker.version == version]

    def adapters(self) -> dict[str, tuple[str, Adapter]]:
        """By name, each with its base model's."""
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

    def adapter(self, name: str) -> tuple[str, Adapter] | None:
        """A lost worker's stay known only while its model has no other."""
        workers = self._workers()
        live = {worker.info.model.names[0] for worker in workers if worker.accepting}
        having = [worker for worker in workers if name in worker.adapters_by_name]
        if not (having := [worker for worker in having if worker.accepting or worker.info.model.names[0] not in live]):
            return None
        having = self.of_one_version(having[0].info.model.names[0], having)
        offers = [(worker.info.model.names[0], worker.adapters_by_name[name]) for worker in having]
        digest = self._versions.choose(f"Adapter {name}", (adapter.digest for _, adapter in offers))
        return next((base, adapter) for base, adapter in offers if adapter.digest == digest)

    def _paired(self, name: str) -> tuple[list[Described], list[Occupancy]]:
        """The model's renders, and those of its workers that take requests and go with one of them."""
        renders = [render for render in self._renders() if name in render.description.model.names]
        kinds = {kind(render.description.model) for render in renders}
        workers = (worker for worker in self._workers() if worker.accepting and worker.kind in kinds)
        return renders, [worker for worker in workers if name in worker.info.model.names]

    def _active(self, name: str, workers: Collection[Occupancy]) -> Occupancy | None:
        """Any worker of the version that takes new requests."""
        if not workers:
            return None
        version = self._versions.choose(f"Workers of {name}", (worker.version for worker in workers))
        return next(worker for worker in workers if worker.version == version)
