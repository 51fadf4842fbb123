"""What the native vision encoders share: from an item's pixels to patches, and from patches to merged squares."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.model.media_items import MediaItem
from tercet_worker.kernels.base import Kernels
from tercet_worker.models.media import MediaEncoder

CLIP_STATISTICS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


def pixel_levels(processor: Mapping[str, Any]) -> Tensor:
    """float64 `[256, 3]`: what the processor makes of each level of each channel."""
    levels = torch.arange(256, dtype=torch.float64)[:, None].repeat(1, 3)
    if processor.get("do_rescale", True):
        levels *= processor.get("rescale_factor", 1 / 255)
    if processor.get("do_normalize", True):
        mean, deviation = (torch.tensor(processor.get(key, 0.5)) for key in ("image_mean", "image_std"))
        levels = (levels - mean) / deviation
    return levels


class PixelEncoder(MediaEncoder):
    """An item is `pixels`, uint8 `[frames, height, width, 3]`. A square of `merge` patches a side makes a row."""

    max_rows: int
    max_frames: int = 1

    def __init__(self, kernels: Kernels, patch_size: int, merge: int, levels: Mapping[str, Tensor]) -> None:
        """`levels` is by kind."""
        super().__init__()
        self.kernels, self.patch_size, self.merge = kernels, patch_size, merge
        self._levels = {
            kind: one.flatten().to(kernels.device, kernels.activation_dtype) for kind, one in levels.items()
        }

    def takes(self, item: MediaItem) -> bool:
        if (pixels := item.tensors.get("pixels")) is None or pixels.dtype != np.uint8 or pixels.ndim != 4:
            return False
        frames, height, width, channels = pixels.shape
        return channels == 3 and frames in (1, self.max_frames) and self.count_rows(height, width) == item.num_rows > 0

    def count_rows(self, height: int, width: int) -> int:
        """0 for a size that it cannot take."""
        unit = self.patch_size * self.merge
        return 0 if height % unit or width % unit else height * width // unit**2

    def largest_item(self, kind: str, max_rows: int) -> MediaItem:
        most, unit = min(self.max_rows, max_rows), self.patch_size * self.merge
        columns = math.isqrt(most)
        pixels = np.zeros((1, most // columns * unit, columns * unit, 3), np.uint8)
        return MediaItem(kind, {"pixels": pixels}, most // columns * columns, columns)

    def patches(self, item: MediaItem) -> Tensor:
        """Normalized, as `[lines, columns, 3, frames, patch_size, patch_size]`. Pixels left over are left out."""
        pixels, size = self.kernels.upload(torch.tensor(item.tensors["pixels"])), self.patch_size
        lines, columns = pixels.shape[1] // size, pixels.shape[2] // size
        cut = pixels[:, : lines * size, : columns * size].unflatten(2, (columns, size)).unflatten(1, (lines, size))
        indices = cut.permute(1, 3, 5, 0, 2, 4).to(torch.int32, memory_format=torch.contiguous_format).mul_(3)
        indices += torch.arange(3, dtype=torch.int32, device=pixels.device)[:, None, None, None]
        return self._levels[item.kind].index_select(0, indices.flatten()).view(indices.shape)

    def squares(self, x: Tensor, columns: int) -> Tensor:
        """From a row for each patch, line by line, to `[rows, merge ** 2, features]`."""
        grid = x.view(-1, self.merge, columns // self.merge, self.merge, x.shape[1])
        return grid.transpose(1, 2).reshape(-1, self.merge**2, x.shape[1])

    def coordinates(self, lines: int, columns: int) -> tuple[Tensor, Tensor]:
        """The line and the column of each patch."""
        places = torch.arange(lines * columns, device=self.kernels.device)
        return places // columns, places % columns


def rotary_frequencies(tower: Mapping[str, Any], width: int, default_base: float, device: torch.device) -> Tensor:
    """`width / 2` of them."""
    base = (tower.get("rope_parameters") or {}).get("rope_theta") or tower.get("rope_theta", default_base)
    frequencies: Tensor = 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    return frequencies.to(device)
