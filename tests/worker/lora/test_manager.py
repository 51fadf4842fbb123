from types import SimpleNamespace

from tercet_worker.config import LoraWeights
from tercet_worker.kernels.base import NO_ADAPTER
from tercet_worker.lora.manager import LoraManager


def test_a_new_adapter_takes_the_slot_of_the_least_recently_used():
    loads = []
    manager = LoraManager(SimpleNamespace(load_adapter=lambda slot, adapter: loads.append((slot, adapter.digest))), 2)
    a, b, c = (LoraWeights(digest, {}) for digest in "abc")
    assert manager.activate([None]) is None
    assert manager.activate([a, None, b, a]) == [0, NO_ADAPTER, 1, 0]
    assert manager.activate([c, a]) == [1, 0]  # `a` is the older, but this step needs it
    assert manager.activate([b]) == [0]
    assert loads == [(0, "a"), (1, "b"), (1, "c"), (0, "b")]
