"""Which adapters are on the device. The scheduler never runs more at once than there are slots."""

from tercet_worker.engine.sequence import Chunk
from tercet_worker.kernels.base import NO_ADAPTER
from tercet_worker.models.base import CausalModel


class AdapterSlots:
    def __init__(self, model: CausalModel, count: int) -> None:
        self._model, self._count = model, count
        self._slots: dict[str, int] = {}  # by digest, least recently used first

    def of(self, chunks: list[Chunk]) -> list[int] | None:
        """Each chunk's slot, filling those that are needed. None if no chunk has an adapter."""
        adapters = [chunk.sequence.request.adapter for chunk in chunks] if self._count else []
        if not (needed := {adapter.digest: adapter for adapter in adapters if adapter}):
            return None
        for digest in needed.keys() & self._slots.keys():
            self._slots[digest] = self._slots.pop(digest)
        for digest, adapter in needed.items():
            if digest not in self._slots:
                if len(self._slots) == self._count:
                    del self._slots[next(iter(self._slots))]
                slot = min(set(range(self._count)).difference(self._slots.values()))
                self._model.load_adapter(slot, adapter)
                self._slots[digest] = slot
        return [self._slots[adapter.digest] if adapter else NO_ADAPTER for adapter in adapters]
