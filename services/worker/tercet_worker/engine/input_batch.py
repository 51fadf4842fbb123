"""Lays a step's chunks out as the tensors that a model takes, in one transfer to the device."""

from array import array

import torch
from torch import Tensor

from tercet_worker.engine.messages import Request
from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.sequence import Chunk
from tercet_worker.kernels.base import NO_ADAPTER, NO_STATE, Batch, Kernels


class InputBatch:
    def __init__(
        self,
        chunks: list[Chunk],
        block_size: int,
        short_rotary: range = range(0),
        adapter_slots: list[int] | None = None,
        has_states: bool = False,
    ) -> None:
        """`short_rotary` is the model's. `adapter_slots` has one for each chunk."""
        self._parts = [array("q") for _ in range(8)]
        token_ids, positions, slots, adapters, rotary_rows, row_starts, block_starts, block_ids = self._parts
        self._block_size, self._short_rotary = block_size, short_rotary
        self._chunks = chunks if has_states else None
        self.has_lora = adapter_slots is not None
        self.embed_ids: list[tuple[Request, list[int]]] = []  # the negative ids, in the order of `Batch.embeds`
        self._num_embeds = 0
        self._placeholders: list[tuple[int, Chunk]] = []
        row_starts.append(0)
        block_starts.append(0)
        num_decodes, max_query_len = 0, 1
        for chunk in chunks:
            sequence, start, end, _ = chunk
            known, blocks = sequence.token_ids, sequence.block_table.block_ids
            if end - start == 1:
                token_ids.append(known[start] if end <= len(known) else 0)
                positions.append(start)
                slots.append(blocks[start // block_size] * block_size + start % block_size)
                num_decodes += max_query_len == 1
            else:
                token_ids += known[start:end]
                positions.extend(range(start, end))
                for first in range(start - start % block_size, end, block_size):
                    shift = blocks[first // block_size] * block_size - first
                    slots.extend(range(shift + max(start, first), shift + min(end, first + block_size)))
                max_query_len = max(max_query_len, end - start)
            if end > len(known):  # only a chunk of one row reaches past the known tokens
                self._placeholders.append((len(token_ids) - 1, chunk))
            elif start < sequence.num_prompt and (sequence.request.embeds or sequence.request.images):
                self._collect_embed_ids(end - start, sequence.request)
            block_ids += blocks
            row_starts.append(len(token_ids))
            block_starts.append(len(block_ids))
        self.num_rows, self._num_decodes, self._max_query_len = len(token_ids), num_decodes, max_query_len
        for slot, chunk in zip(adapter_slots or (), chunks, strict=self.has_lora):
            adapters.extend([slot] * (chunk.end - chunk.start))
        for sequence, start, end, _ in chunks if short_rotary else ():
            # A draft model's short factors may end before those of the model that it serves.
            short = sequence.short_rotary and end <= len(short_rotary)
            rotary_rows.extend(short_rotary[start:end] if short else range(start, end))

    @property
    def only_decodes(self) -> bool:
        return self._max_query_len == 1 and not self.embed_ids

    def pad(self, rows: int, padding_block: int) -> None:
        """Add sequences of one token, which read and write a block that no real sequence is given."""
        token_ids, positions, slots, adapters, rotary_rows, row_starts, block_starts, block_ids = self._parts
        for _ in range(rows - self.num_rows):
            token_ids.append(0)
            positions.append(0)
            slots.append(padding_block * self._block_size)
            if self.has_lora:
                adapters.append(NO_ADAPTER)
            if self._short_rotary:
                rotary_rows.append(0)
            block_ids.append(padding_block)
            row_starts.append(len(token_ids))
            block_starts.append(len(block_ids))
        self._num_decodes = rows

    def upload(self, kernels: Kernels, previous: SamplerOutput | None = None, buffer: Tensor | None = None) -> Batch:
        """In a `buffer`, the number of rows and `has_lora` fix each tensor's place, as only the last varies."""
        if self._chunks is not None:
            self._add_states(self._chunks)
        joined = kernels.upload(torch.frombuffer(bytearray().join(self._parts), dtype=torch.int64))
        sizes = [len(part) for part in self._parts]
        if buffer is not None:
            buffer[: len(joined)] = joined
            joined, sizes[-1] = buffer, len(buffer) - sum(sizes[:-1])
        parts = joined.split_with_sizes(sizes)
        token_ids, positions, slots, adapters, rotary_rows, row_starts, block_starts, block_ids = parts
        if self._placeholders:  # the last step's tokens go straight into this one, without passing through the host
            assert previous is not None
            pairs = array(
                "q", [number for row, chunk in self._placeholders for number in (row, previous.rows[chunk.sequence])]
            )
            rows, sources = kernels.upload(torch.frombuffer(pairs, dtype=torch.int64)).view(-1, 2).unbind(1)
            token_ids[rows] = previous.token_ids[sources].clamp_(min=0)
        return Batch(
            token_ids,
            positions,
            slots,
            row_starts,
            block_starts,
            block_ids,
            num_decodes=self._num_decodes,
            max_query_len=self._max_query_len,
            adapter_slots=adapters if self.has_lora else None,
            rotary_rows=rotary_rows if self._short_rotary else None,
        )

    def _add_states(self, chunks: list[Chunk]) -> None:
        _, positions, slots, _, _, _, block_starts, block_ids = self._parts
        block_starts.append(len(block_ids))
        for sequence, start, end, _ in chunks:
            slot = sequence.block_table.state_slot
            block_ids.extend((slot if start else NO_STATE, end - start))
            slots.extend([NO_STATE] * (end - start - 1) + [slot])
            block_starts.append(len(block_ids))
        for _ in range(len(positions) - self.num_rows):
            block_ids.extend((NO_STATE, 1))
            slots.append(NO_STATE)
            block_starts.append(len(block_ids))

    def _collect_embed_ids(self, count: int, request: Request) -> None:
        """Move the negative ones of the last `count` ids to `embed_ids`, and renumber them by their rows there."""
        token_ids, own = self._parts[0], []
        for index in range(len(token_ids) - count, len(token_ids)):
            if token_ids[index] < 0:
                own.append(token_ids[index])
                self._num_embeds += 1
                token_ids[index] = -self._num_embeds
        if own:
            self.embed_ids.append((request, own))
