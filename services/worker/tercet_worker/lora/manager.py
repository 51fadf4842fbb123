"""Which adapters are on the device. The scheduler never runs more at once than there are slots."""

from tercet_worker.config import LoraWeights
from tercet_worker.kernels.base import NO_ADAPTER
from tercet_worker.models.base import CausalModel


class LoraManager:
    def __init__(self, model: CausalModel, num_slots: int) -> None:
        self._model, self.num_slots = model, num_slots
        self._slots: dict[str, int] = {}  # by digest, least recently used first

    def activate(self, adapters: list[LoraWeights | None]) -> list[int] | None:
        """Each one's slot, after loading those that have none. None if there is no adapter among them."""
        if not (needed := {adapter.digest: adapter for adapter in adapters if adapter}):
            return None
        for digest in needed.keys() & self._slots.keys():
            self._slots[digest] = self._slots.pop(digest)
        for digest, adapter in needed.items():
            if digest not in self._slots:
                if len(self._slots) == self.num_slots:
                    del self._slots[next(iter(self._slots))]
                slot = min(set(range(self.num_slots)).difference(self._slots.values()))
                self._model.load_adapter(slot, adapter)
                self._slots[digest] = slot
        return [self._slots[adapter.digest] if adapter else NO_ADAPTER for adapter in adapters]
