"""Media items as they travel."""

import hashlib

import numpy as np
from PIL import Image

from tercet.model.media_items import MediaItem
from tercet.v1 import media_pb2


def pixel_item(kind: str, frames: list[Image.Image], num_rows: int, num_columns: int = 0) -> MediaItem:
    """The worker normalizes, so that a quarter of the bytes travel."""
    return MediaItem(kind, {"pixels": np.stack([np.asarray(frame) for frame in frames])}, num_rows, num_columns)


def to_proto(item: MediaItem, token_id: int) -> media_pb2.MediaItem:
    message = media_pb2.MediaItem(
        kind=item.kind, num_rows=item.num_rows, num_columns=item.num_columns, token_id=token_id
    )
    layout = [(name, tensor.dtype.name, tensor.shape) for name, tensor in sorted(item.tensors.items())]
    digest = hashlib.sha256(repr((item.kind, item.num_rows, item.num_columns, layout)).encode())
    for name, dtype, shape in layout:
        digest.update(data := item.tensors[name].tobytes())
        message.tensors[name].MergeFrom(media_pb2.Tensor(dtype=dtype, shape=shape, data=data))
    message.digest = digest.digest()
    return message
