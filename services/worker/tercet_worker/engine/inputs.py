"""Lays a step's chunks out as the tensors that a model takes, in one transfer to the device."""

from array import array
from itertools import takewhile

import torch
from torch import Tensor

from tercet_worker.engine.sampler import Sampled
from tercet_worker.engine.sequence import Chunk
from tercet_worker.kernels.base import Batch, Kernels
from tercet_worker.models.base import CausalModel


class Inputs:
    def __init__(self, chunks: list[Chunk], block_size: int, model: CausalModel) -> None:
        self._parts = token_ids, positions, slots, row_starts, block_starts, block_ids = [array("q") for _ in range(6)]
        self._block_size, self._hidden_size, self._scale = block_size, model.hidden_size, model.embedding_scale
        self._embeds = bytearray()
        self._awaited: list[tuple[int, Chunk]] = []
        row_starts.append(0)
        block_starts.append(0)
        for chunk in chunks:
            sequence, start, end, _ = chunk
            token_ids += sequence.token_ids[start:end]
            if end > len(sequence.token_ids):
                self._awaited.append((len(token_ids), chunk))
                token_ids.append(0)
            if sequence.request.embeds and start < sequence.num_prompt:
                self._gather_embeds(end - start, sequence.request.embeds.values)
            blocks = sequence.blocks
            for position in range(start, end):
                positions.append(position)
                slots.append(blocks[position // block_size] * block_size + position % block_size)
            block_ids += blocks
            row_starts.append(len(token_ids))
            block_starts.append(len(block_ids))
        self.rows = len(token_ids)
        counts = [chunk.end - chunk.start for chunk in chunks]
        self._num_decodes, self._most_rows = len(list(takewhile((1).__eq__, counts))), max(counts, default=1)

    @property
    def only_decodes(self) -> bool:
        return self._most_rows == 1 and not self._embeds

    def pad(self, rows: int, spare_block: int) -> None:
        """Add sequences of one token, which read and write a block that no real sequence is given."""
        token_ids, positions, slots, row_starts, block_starts, block_ids = self._parts
        for _ in range(rows - self.rows):
            token_ids.append(0)
            positions.append(0)
            slots.append(spare_block * self._block_size)
            block_ids.append(spare_block)
            row_starts.append(len(token_ids))
            block_starts.append(len(block_ids))
        self._num_decodes = rows

    def upload(self, kernels: Kernels, previous: Sampled | None, buffer: Tensor | None = None) -> Batch:
        """In a `buffer`, the number of rows fixes each tensor's place, since only the last varies otherwise."""
        joined = kernels.upload(torch.frombuffer(bytearray().join(self._parts), dtype=torch.int64))
        sizes = [len(part) for part in self._parts]
        if buffer is not None:
            buffer[: len(joined)] = joined
            joined, sizes[-1] = buffer, len(buffer) - sum(sizes[:-1])
        embeds = None
        if self._embeds:
            embeds = kernels.upload(
                torch.frombuffer(self._embeds, dtype=torch.float32).view(-1, self._hidden_size) / self._scale
            )
        token_ids, positions, slots, row_starts, block_starts, block_ids = joined.split_with_sizes(sizes)
        if self._awaited:  # the last step's tokens go straight into this one, without a visit to the host
            assert previous is not None
            pairs = array(
                "q", [number for row, chunk in self._awaited for number in (row, previous.rows[chunk.sequence])]
            )
            rows, sources = kernels.upload(torch.frombuffer(pairs, dtype=torch.int64)).view(-1, 2).unbind(1)
            token_ids[rows] = previous.token_ids[sources].clamp_(min=0)
        return Batch(
            token_ids, positions, slots, row_starts, block_starts, block_ids, embeds, self._num_decodes, self._most_rows
        )

    def _gather_embeds(self, count: int, source: bytearray) -> None:
        """Copy the rows that the last `count` ids stand for, and renumber those ids to their new places."""
        token_ids, row_bytes = self._parts[0], 4 * self._hidden_size
        for index in range(len(token_ids) - count, len(token_ids)):
            if (row := -1 - token_ids[index]) >= 0:
                token_ids[index] = -1 - len(self._embeds) // row_bytes
                self._embeds += source[row * row_bytes : (row + 1) * row_bytes]
