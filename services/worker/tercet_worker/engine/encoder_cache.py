"""The input embeddings that a prompt's negative ids stand for: the caller's own, or an encoder's output."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.media_items import MediaItem
from tercet_worker.engine.messages import Request
from tercet_worker.layers.encoder import Work
from tercet_worker.models.base import CausalModel

MAX_CACHED_BYTES = 256 << 20
"""Beyond the newest item. It bridges the steps that an item's rows take; after that, the prefix cache does the work."""

_Key = tuple[bytes, bytes]


class EncodingFailed(Exception):
    def __init__(self, request: Request) -> None:
        super().__init__(request.id)
        self.request = request


class _Begun(NamedTuple):
    key: _Key
    work: Work[Tensor]


def _key(request: Request, item: MediaItem) -> _Key:
    """Scopes share nothing, or the time taken would tell one of them what another has sent."""
    return request.cache_scope, item.digest


class EncoderCache:
    """A large item is encoded a little at each step, so that it stalls no other sequence and can be aborted."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._encoded: OrderedDict[_Key, Tensor] = OrderedDict()  # least recently used first
        self._num_bytes = 0
        self._begun: _Begun | None = None
        self.num_encoded = 0  # ever

    @property
    def is_busy(self) -> bool:
        return self._begun is not None

    def has(self, request: Request, item: MediaItem) -> bool:
        return _key(request, item) in self._encoded

    @torch.inference_mode()
    def advance(
        self, wanted: Sequence[tuple[Request, MediaItem]], budget: int, in_use: Iterable[tuple[Request, MediaItem]]
    ) -> None:
        """Works on these in order, for about that many rows times layers. One that has been begun goes first.
        They wait if there is no room beside those `in_use`, which would have to be encoded again."""
        pending = {_key(*pair): pair for pair in wanted if not self.has(*pair)}
        if self._begun and self._begun.key not in pending:
            self._begun = None
        held = sum({_key(*pair): self.rows(*pair).nbytes for pair in in_use if self.has(*pair)}.values())
        added, room = 0, min(MAX_CACHED_BYTES // 4, MAX_CACHED_BYTES - held)  # or they would push each other out unread
        while pending and budget > 0 and added < room:
            request, item = pending[key := self._begun.key if self._begun else next(iter(pending))]
            self._begun = self._begun or _Begun(key, self._start(item))
            try:
                budget -= next(self._begun.work)
            except StopIteration as done:
                self._begun, added = None, added + self._keep(key, done.value).nbytes
                del pending[key]
            except Exception as error:
                self._begun = None
                raise EncodingFailed(request) from error

    def get_embeds(self, request: Request, token_ids: list[int]) -> Tensor:
        """float32 `[len(token_ids), width]`, on the device. An item that is not at hand is encoded now."""
        model, upload = self._model, self._model.kernels.upload
        if request.embeds:
            table = torch.frombuffer(request.embeds.values, dtype=torch.float32).view(-1, model.hidden_size)
            rows = upload(table[-1 - torch.tensor(token_ids)])
            return functional.pad(rows, (0, model.media.width - model.hidden_size)) if model.media else rows
        assert request.media is not None
        pieces = []
        for _, group in groupby(map(request.media.locate, token_ids), key=lambda place: place[0].digest):
            items, numbers = zip(*group, strict=True)
            pieces.append(self.rows(request, items[0])[upload(torch.tensor(numbers))])
        return torch.cat(pieces).float()

    def rows(self, request: Request, item: MediaItem) -> Tensor:
        if (key := _key(request, item)) in self._encoded:
            self._encoded.move_to_end(key)
            return self._encoded[key]
        work = self._start(item)
        try:
            while True:
                next(work)
        except StopIteration as done:
            return self._keep(key, done.value)

    def _start(self, item: MediaItem) -> Work[Tensor]:
        assert self._model.media is not None
        while self._num_bytes > MAX_CACHED_BYTES:
            self._num_bytes -= self._encoded.popitem(last=False)[1].nbytes
        rows = yield from self._model.media.encoders[item.kind].encode(item)
        if item.num_rows and len(rows) != item.num_rows:
            raise ValueError(f"the encoder made {len(rows)} rows of an item that should have {item.num_rows}")
        return rows

    def _keep(self, key: _Key, rows: Tensor) -> Tensor:
        self._encoded[key] = rows
        self._num_bytes += rows.nbytes
        self.num_encoded += 1
        return rows
