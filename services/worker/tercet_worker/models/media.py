"""What the engine needs of a model's image, video and audio encoders."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn

from tercet.model.media_items import MediaItem
from tercet_worker.layers.encoder import Work


class MediaEncoder(nn.Module, ABC):
    """Turns an item into rows that stand in a prompt as tokens do. Their bits depend on nothing but the item."""

    @abstractmethod
    def takes(self, item: MediaItem) -> bool:
        """Whether its tensors have the right shapes. They may not, from a render service for another model."""

    @abstractmethod
    def encode(self, item: MediaItem) -> Work[Tensor]:
        """`[item.num_rows, width]`, on the device."""

    @abstractmethod
    def largest_item(self, kind: str, max_rows: int) -> MediaItem:
        """A blank one, to measure memory with. It has no more than `max_rows` rows, if an item can be that small."""


class MediaInputs(nn.Module):
    """How a model takes media. Only the first stage of a pipeline has the encoders."""

    def __init__(
        self,
        encoders: Mapping[str, MediaEncoder],
        width: int,
        *,
        whole_kinds: tuple[str, ...] = (),
        max_whole_rows: int = 0,
        mrope: bool = False,
    ) -> None:
        super().__init__()
        self.encoders, self._modules_of_encoders = dict(encoders), nn.ModuleList(encoders.values())
        self.width = width
        """Of an encoded row: the hidden size, or a multiple if later layers get features of their own."""
        self.whole_kinds, self.max_whole_rows = whole_kinds, max_whole_rows
        """A row of such an item may see the item's later rows, so no step ends within one. It has at most so many."""
        self.mrope = mrope
        """Rows are rotated by their place in their item's grid, and the text after them by less than its position."""

    def refusal(self, item: MediaItem) -> str | None:
        if (encoder := self.encoders.get(item.kind)) is None:
            return f"the worker has no encoder for {item.kind}"
        if not encoder.takes(item) or (item.kind in self.whole_kinds and item.num_rows > self.max_whole_rows):
            return f"the {item.kind} was prepared for another model than the worker's"
        return None
