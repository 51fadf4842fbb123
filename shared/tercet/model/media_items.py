"""A request's media items, and which of their rows a prompt's negative ids stand for. `media.proto` has the fields."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, TypeVar

if TYPE_CHECKING:
    from numpy.typing import NDArray


class MediaItem(NamedTuple):
    kind: str
    tensors: Mapping[str, "NDArray[Any]"]
    num_rows: int
    num_columns: int = 0
    digest: bytes = b""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class _HasRows(Protocol):
    @property
    def digest(self) -> bytes: ...

    @property
    def num_rows(self) -> int: ...


_Item = TypeVar("_Item", bound=_HasRows, covariant=True)


class Run(NamedTuple, Generic[_Item]):
    """A prompt's positions from `start` up to `end` hold successive rows of one item."""

    start: int
    end: int
    item: _Item
    first_row: int  # among the item's own


@dataclass(frozen=True)
class MediaRows(Generic[_Item]):
    items: Sequence[_Item]
    first_rows: Sequence[int]  # ascending

    @classmethod
    def of(cls, items: Sequence[_Item]) -> Self:
        return cls(items, list(accumulate((item.num_rows for item in items), initial=0))[:-1])

    def locate(self, token_id: int) -> tuple[_Item, int]:
        """The item, and the row in it. Raises a `LookupError` if there is none."""
        index = bisect_right(self.first_rows, -1 - token_id) - 1
        if index < 0 or (row := -1 - token_id - self.first_rows[index]) >= self.items[index].num_rows:
            raise LookupError(token_id)
        return self.items[index], row

    def runs(self, token_ids: Sequence[int]) -> list[Run[_Item]]:
        runs, position, length = list[Run[_Item]](), 0, len(token_ids)
        while position < length:
            start, first_id, position = position, token_ids[position], position + 1
            if first_id < 0:
                item, row = self.locate(first_id)
                end = min(length, start + item.num_rows - row)
                while position < end and token_ids[position] == first_id - (position - start):
                    position += 1
                runs.append(Run(start, position, item, row))
        return runs

    def used_by(self, token_ids: Iterable[int]) -> Self:
        """Without the items that a prompt has no row of. The others' rows keep their numbers."""
        used = sorted({bisect_right(self.first_rows, -1 - token_id) - 1 for token_id in token_ids if token_id < 0})
        return type(self)([self.items[index] for index in used], [self.first_rows[index] for index in used])
