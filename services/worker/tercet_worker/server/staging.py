"""Checks the embeddings and images that gateways send ahead of their sequences."""

from collections.abc import Callable, Sequence

from tercet.model.block_hashes import tile_digest
from tercet.runtime.errors import InvalidRequest
from tercet.v1 import worker_pb2 as pb
from tercet_worker.engine.messages import Embeds, Images, Tile
from tercet_worker.executor import ipc

Staged = Embeds | Images
EmbedsReader = Callable[[Sequence[bytes], int], tuple[Embeds, list[int]]]


def read(
    request: pb.StageRequest, model: ipc.EngineReady, read_embeds: EmbedsReader | None
) -> tuple[Staged, list[int]]:
    """Also returns each tensor's number of rows."""
    if not request.tiles:
        if read_embeds is None:
            raise InvalidRequest("prompt_embeds needs --enable-prompt-embeds.", param="prompt_embeds")
        return read_embeds(request.tensors, model.hidden_size)
    tiles = [Tile(pixels, tile_digest(pixels)) for pixels in request.tiles]
    if not model.tile_size or any(len(tile.pixels) != 3 * model.tile_size**2 for tile in tiles):
        raise InvalidRequest("The model takes no images of this size.")
    return Images(dict(enumerate(tiles)), model.rows_per_tile), []


def size(staged: Staged) -> int:
    return len(staged.values) if isinstance(staged, Embeds) else sum(len(tile.pixels) for tile in staged.tiles.values())
