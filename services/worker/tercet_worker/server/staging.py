"""Checks the embeddings and media items that gateways send ahead of their sequences."""

from collections.abc import Callable, Sequence

import numpy as np

from tercet.model.media_items import MediaItem, MediaRows
from tercet.runtime.errors import InvalidRequest, quoted
from tercet.v1 import media_pb2
from tercet.v1 import worker_pb2 as pb
from tercet_worker.engine.messages import Embeds
from tercet_worker.executor import ipc

Staged = Embeds | MediaRows[MediaItem]
EmbedsReader = Callable[[Sequence[bytes], int], tuple[Embeds, list[int]]]
_DTYPES = "uint8", "int64", "float32"


def read(
    request: pb.StageRequest, model: ipc.EngineReady, read_embeds: EmbedsReader | None
) -> tuple[Staged, list[int]]:
    """Also returns each tensor's number of rows."""
    if not request.media:
        if read_embeds is None:
            raise InvalidRequest("prompt_embeds needs --enable-prompt-embeds.", param="prompt_embeds")
        return read_embeds(request.tensors, model.hidden_size)
    if lacking := {item.kind for item in request.media}.difference(model.media_kinds):
        raise InvalidRequest(
            f"The worker has no encoder for {quoted(min(lacking))}: the checkpoint lacks it, or the worker's "
            "--limit-mm-per-prompt leaves it out."
        )
    return MediaRows.of(list(map(_read_item, request.media))), []


def _read_item(item: media_pb2.MediaItem) -> MediaItem:
    try:
        tensors = {
            name: np.frombuffer(tensor.data, _DTYPES[_DTYPES.index(tensor.dtype)]).reshape(tensor.shape[:])
            for name, tensor in item.tensors.items()
        }
    except ValueError:
        raise InvalidRequest("A media item's tensor does not have its stated type and shape.") from None
    return MediaItem(item.kind, tensors, item.num_rows, item.num_columns, item.digest)


def size(staged: Staged) -> int:
    return len(staged.values) if isinstance(staged, Embeds) else sum(item.nbytes for item in staged.items)
