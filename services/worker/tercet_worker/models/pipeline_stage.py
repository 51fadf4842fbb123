"""One stage of a pipeline: a decoder that holds some of the layers, and its part in each step.

Only the first stage has an engine, to which it looks like a whole model. It sends each step round the ring with the
residual stream as its `embeds`, and gets the final hidden states back. So the other stages know no requests, blocks or
samplers, and one stage computes at a time.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from tercet_worker.config import LoraWeights
from tercet_worker.distributed.ring import Ring
from tercet_worker.kernels.base import Batch, Cache, Forward
from tercet_worker.kv_cache.copier import BlockCopier, Move
from tercet_worker.kv_cache.spec import KVCacheSpec
from tercet_worker.models.base import CausalModel

_STEP, _ADAPTER, _COPY, _PING = "step", "adapter", "copy", "ping"


class PipelineStage(CausalModel):
    """Until `connect`, it runs its own layers alone, so that the memory of its steps can be measured."""

    recordable = graphable = False  # it records its own layers, between what it receives and what it sends

    def __init__(self, own: CausalModel, ring: Ring, stage_specs: list[list[KVCacheSpec]]) -> None:
        super().__init__()
        self.own, self._ring, self._stage_specs = own, ring, stage_specs
        self.kernels, self.stage, self.media = own.kernels, own.stage, own.media
        self.vocab_size, self.hidden_size, self.embedding_scale = own.vocab_size, own.hidden_size, own.embedding_scale
        self.cache_specs, self.short_rotary, self.takes_embeds = own.cache_specs, own.short_rotary, own.takes_embeds
        self._connected, self._recorded_rows = False, 0
        self._run: Forward | None = None
        self._later_modules: set[str] = set()  # that adapters may add to

    @property
    def stage_specs(self) -> list[list[KVCacheSpec]]:
        return self._stage_specs

    def reserve_rows(self, max_rows: int) -> None:
        self.own.reserve_rows(max_rows)

    def connect(self, max_rows: int, *, record: bool) -> None:
        """From here on it must always be given the same cache."""
        self.reserve_rows(max_rows)
        self._connected, self._recorded_rows = True, max_rows if record and self.own.recordable else 0

    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        if not self._connected:
            if not self.stage.is_first:
                batch = batch._replace(embeds=self._zeros(len(batch.positions), self.hidden_size))
            return self.own.forward(self.own.prepare(batch), cache)
        stream = self._run_own_layers(batch, cache)
        self._ring.send(_STEP, batch._replace(embeds=stream)._asdict())
        return self._ring.receive_tensor(stream.new_empty(stream.shape))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.own.logits(hidden) if self.stage.is_first else self._zeros(len(hidden), self.vocab_size)

    def make_adapter_slots(self, count: int, rank: int) -> dict[str, tuple[int, int]]:
        stages = self._ring.gather(self.own.make_adapter_slots(count, rank))
        self._later_modules = {name for shapes in stages[self.stage.index + 1 :] for name in shapes}
        return {name: tuple(shape) for shapes in stages for name, shape in shapes.items()}

    def load_adapter(self, slot: int, adapter: LoraWeights) -> None:
        if self._connected and not self.stage.is_last:
            later = {name: pair for name, pair in adapter.modules.items() if name in self._later_modules}
            values = {f"{name} {side}": torch.tensor(pair[side]) for name, pair in later.items() for side in (0, 1)}
            self._ring.send(_ADAPTER, {"slot": slot, "digest": adapter.digest, "names": [*later], **values})
        self.own.load_adapter(slot, adapter)

    def ping(self) -> None:
        """Returns once every stage has answered. An idle step has nothing else in which a frozen one would show."""
        self._ring.send(_PING, {})
        self._ring.receive()

    def copy_later_blocks(self, moves: Sequence[Move], *, out: bool) -> bool:
        """Returns whether the other stages have copied their parts."""
        self._ring.send(_COPY, {"moves": moves, "out": out})
        return "failed" not in self._ring.receive()[1]

    @torch.inference_mode()
    def follow(self, cache: list[Cache], copier: BlockCopier | None) -> NoReturn:
        """The loop of every stage but the first."""
        while True:
            kind, values = self._ring.receive()
            if kind == _STEP:
                self._follow_step(Batch(**values), cache)
            elif kind == _ADAPTER:
                self.load_adapter(values["slot"], _read_adapter(values))
            else:
                if kind == _COPY and copier and copier.copy(values["moves"], out=values["out"]).exception():
                    values["failed"] = True
                self._ring.send(kind, values)

    def _follow_step(self, batch: Batch, cache: list[Cache]) -> None:
        assert batch.embeds is not None
        stream = self._run_own_layers(batch._replace(embeds=batch.embeds.float()), cache)
        if self.stage.is_last:
            self._ring.send_tensor(stream)
        else:
            self._ring.send(_STEP, batch._replace(embeds=stream)._asdict())

    def _run_own_layers(self, batch: Batch, cache: list[Cache]) -> Tensor:
        if self._run is None:
            eager = partial(self.own.forward, cache=cache)
            self._run = self.kernels.capture(eager, self._recorded_rows) if self._recorded_rows else eager
        return self._run(self.own.prepare(batch))

    def _zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, device=self.kernels.device)


def _read_adapter(values: Mapping[str, Any]) -> LoraWeights:
    modules = {name: (values[f"{name} 0"].numpy(), values[f"{name} 1"].numpy()) for name in values["names"]}
    return LoraWeights(values["digest"], modules)
