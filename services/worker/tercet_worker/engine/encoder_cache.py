"""The input embeddings that a prompt's negative ids stand for: the caller's own, or the vision encoder's output."""

from collections import OrderedDict
from itertools import groupby

import torch
from torch import Tensor

from tercet_worker.engine.messages import Request, Tile
from tercet_worker.models.base import CausalModel

MAX_CACHED_TILES = 32
"""Enough that a tile which a chunk's edge has cut is not encoded twice. Beyond that, the prefix cache does the work."""


class EncoderCache:
    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._encoded: OrderedDict[tuple[bytes, bytes], Tensor] = OrderedDict()  # least recently used first

    def get_embeds(self, request: Request, token_ids: list[int]) -> Tensor:
        """float32 `[len(token_ids), hidden_size]`, on the device."""
        upload = self._model.kernels.upload
        if request.embeds:
            table = torch.frombuffer(request.embeds.values, dtype=torch.float32).view(-1, self._model.hidden_size)
            return upload(table[-1 - torch.tensor(token_ids)])
        assert request.images is not None
        pieces = []
        for number, places in groupby(map(request.images.locate, token_ids), key=lambda place: place[0]):
            rows = self._encode(request.images.tiles[number], request.cache_scope)
            pieces.append(rows[upload(torch.tensor([row for _, row in places]))])
        return torch.cat(pieces)

    def _encode(self, tile: Tile, scope: bytes) -> Tensor:
        """Scopes share nothing, or the time taken would tell one of them what another has sent."""
        if (key := (scope, tile.digest)) not in self._encoded:
            vision = self._model.vision
            assert vision is not None
            pixels = torch.frombuffer(bytearray(tile.pixels), dtype=torch.uint8)
            self._encoded[key] = vision(self._model.kernels.upload(pixels.view(vision.tile_size, vision.tile_size, 3)))
            if len(self._encoded) > MAX_CACHED_TILES:
                self._encoded.popitem(last=False)
        self._encoded.move_to_end(key)
        return self._encoded[key]
