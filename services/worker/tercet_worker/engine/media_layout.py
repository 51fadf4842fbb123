"""Where a prompt's media items lie, and what follows from that for its positions."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from tercet.model.media_items import MediaItem, MediaRows, Run

_end = attrgetter("end")


class MediaLayout:
    def __init__(self, media: MediaRows[MediaItem], prompt_token_ids: Sequence[int]) -> None:
        self.runs = media.runs(prompt_token_ids)
        self.digests = frozenset(item.digest for item in media.items)

    def runs_within(self, start: int, end: int) -> Iterator[Run[MediaItem]]:
        """Those that have a position from `start` up to `end`."""
        later = islice(self.runs, bisect_right(self.runs, start, key=_end), None)
        return takewhile(lambda run: run.start < end, later)

    def horizons(self, start: int, end: int, kinds: tuple[str, ...]) -> NDArray[np.int64]:
        """As `Batch.horizons`, where the rows of an item of these kinds see all of it."""
        horizons = np.arange(start, end)
        for run in self.runs_within(start, end):
            if run.item.kind in kinds:
                horizons[max(0, run.start - start) : run.end - start] = min(run.end, end) - 1
        return horizons

    def rotary_positions(self, start: int, end: int) -> NDArray[np.int64]:
        """For M-RoPE: `[end - start, 3]`, by time, line and column."""
        known = self._grid_positions[start:end]
        later = np.arange(start + len(known), end) + self.rotary_shift
        return np.concatenate([known, np.broadcast_to(later[:, None], (len(later), 3))])

    @cached_property
    def rotary_shift(self) -> int:
        """What is added to a position after the last item. An item takes only as many as its longer side has rows."""
        return int(self._grid_positions.max()) + 1 - len(self._grid_positions)

    @cached_property
    def _grid_positions(self) -> NDArray[np.int64]:
        """As far as the last item's end."""
        positions, following, done = np.empty((self.runs[-1].end, 3), np.int64), 0, 0
        for start, end, item, first_row in self.runs:
            positions[done:start] = np.arange(following, following := following + start - done)[:, None]
            lines, columns = np.divmod(np.arange(first_row, first_row + end - start), item.num_columns or item.num_rows)
            positions[start:end] = following + np.stack([np.zeros_like(lines), lines, columns], axis=1)
            following, done = int(positions[start:end].max()) + 1, end
        return positions
