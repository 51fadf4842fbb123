"""Lays a step's chunks out as the tensors that a model takes, in one transfer to the device."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, repeat

import numpy as np
import torch
from torch import Tensor

from tercet_worker.engine.messages import Request
from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.sequence import Chunk
from tercet_worker.kernels.base import NO_ADAPTER, NO_STATE, Batch, Kernels
from tercet_worker.kv_cache.plan import CachePlan
from tercet_worker.models.media import MediaInputs


def upload_arrays(kernels: Kernels, arrays: "list[array[int]]", buffer: Tensor | None = None) -> Sequence[Tensor]:
    """In one transfer. In a `buffer` the last takes all that is left, so that its length changes no shape."""
    joined = kernels.upload(torch.frombuffer(bytearray().join(arrays), dtype=torch.int64))
    sizes = [len(part) for part in arrays]
    if buffer is not None:
        buffer[: len(joined)] = joined
        joined, sizes[-1] = buffer, len(buffer) - sum(sizes[:-1])
    return joined.split_with_sizes(sizes)


class InputBatch:
    def __init__(
        self,
        chunks: list[Chunk],
        plan: CachePlan,
        short_rotary: range = range(0),
        adapter_slots: list[int] | None = None,
        media: MediaInputs | None = None,
    ) -> None:
        """`short_rotary` and `media` are the model's. `adapter_slots` has one for each chunk."""
        self._parts = [array("q") for _ in range(5)]
        token_ids, positions, adapters, rotary_rows, row_starts = self._parts
        self._chunks, self._plan, self._media = chunks, plan, media
        self._has_rotary_rows = bool(short_rotary or (media and media.mrope))
        self.has_lora = adapter_slots is not None
        self.embed_ids: list[tuple[Request, list[int]]] = []  # the negative ids, in the order of `Batch.embeds`
        self._num_embeds = self._num_padding = self._padding_page = 0
        self._placeholders: list[tuple[int, Chunk]] = []
        row_starts.append(0)
        num_decodes, max_query_len = 0, 1
        for chunk in chunks:
            sequence, start, end, _ = chunk
            known = sequence.token_ids
            if end - start == 1:
                token_ids.append(known[start] if end <= len(known) else 0)
                positions.append(start)
                num_decodes += max_query_len == 1
            else:
                token_ids += known[start:end]
                positions.extend(range(start, end))
                max_query_len = max(max_query_len, end - start)
            if end > len(known):  # only a chunk of one row reaches past the known tokens
                self._placeholders.append((len(token_ids) - 1, chunk))
            elif start < sequence.num_prompt and (sequence.request.embeds or sequence.layout):
                self._collect_embed_ids(end - start, sequence.request)
            row_starts.append(len(token_ids))
        self.num_rows, self._num_decodes, self._max_query_len = len(token_ids), num_decodes, max_query_len
        for slot, chunk in zip(adapter_slots or (), chunks, strict=self.has_lora):
            adapters.extend([slot] * (chunk.end - chunk.start))
        for sequence, start, end, _ in chunks if self._has_rotary_rows else ():
            if not short_rotary:  # an item's own rows get theirs from `Batch.rotary_positions`
                shift = layout.rotary_shift if (layout := sequence.layout) and start >= layout.runs[-1].end else 0
                rotary_rows.extend(range(start + shift, end + shift))
            elif sequence.short_rotary and end <= len(short_rotary):  # a draft model's may end before its target's
                rotary_rows.extend(short_rotary[start:end])
            else:
                rotary_rows.extend(range(start, end))

    @property
    def only_decodes(self) -> bool:
        return self._max_query_len == 1 and not self.embed_ids and not self._is_among_items

    @property
    def _is_among_items(self) -> bool:
        """Some row is an item's, or lies before one."""
        chunks = self._chunks if self._media else ()
        return any(one.layout and start < one.layout.runs[-1].end for one, start, _, _ in chunks)

    @staticmethod
    def buffer_len(rows: int, plan: CachePlan, context_len: int) -> int:
        """Enough for that many decodes."""
        return 1 + 5 * rows + len(plan.groups) * (1 + rows * (4 + context_len // plan.block_size))

    def pad(self, rows: int, padding_page: int) -> None:
        """Add sequences of one token, which read and write a page that no real sequence is given."""
        token_ids, positions, adapters, rotary_rows, row_starts = self._parts
        self._num_padding, self._padding_page = rows - self.num_rows, padding_page
        for _ in range(self._num_padding):
            token_ids.append(0)
            positions.append(0)
            if self.has_lora:
                adapters.append(NO_ADAPTER)
            if self._has_rotary_rows:
                rotary_rows.append(0)
            row_starts.append(len(token_ids))

    def upload(self, kernels: Kernels, previous: SamplerOutput | None = None, buffer: Tensor | None = None) -> Batch:
        """In a `buffer`, the number of rows and `has_lora` fix each tensor's place, as only the last varies."""
        parts = upload_arrays(kernels, [*self._parts, *self._group_parts()], buffer)
        token_ids, positions, adapters, rotary_rows, row_starts, slots, block_starts, block_ids = parts
        if self._placeholders:  # the last step's tokens go straight into this one, without passing through the host
            assert previous is not None
            pairs = array(
                "q", [number for row, chunk in self._placeholders for number in (row, previous.rows[chunk.sequence])]
            )
            rows, sources = kernels.upload(torch.frombuffer(pairs, dtype=torch.int64)).view(-1, 2).unbind(1)
            token_ids[rows] = previous.token_ids[sources].clamp_(min=0)
        batch = Batch(
            token_ids,
            positions,
            slots,
            row_starts,
            block_starts,
            block_ids,
            num_decodes=self._num_decodes + self._num_padding,
            max_query_len=self._max_query_len,
            adapter_slots=adapters if self.has_lora else None,
            rotary_rows=rotary_rows if self._has_rotary_rows else None,
        )
        return self._with_media_positions(batch, kernels) if self._is_among_items else batch

    def _with_media_positions(self, batch: Batch, kernels: Kernels) -> Batch:
        assert self._media is not None
        kinds, layouts = self._media.whole_kinds, [(one.layout, start, end) for one, start, end, _ in self._chunks]
        if self._media.mrope:
            parts = [
                layout.rotary_positions(start, end) if layout else np.arange(start, end)[:, None].repeat(3, 1)
                for layout, start, end in layouts
            ]
            batch = batch._replace(rotary_positions=kernels.upload(torch.from_numpy(np.concatenate(parts))))
        if kinds:
            parts = [one.horizons(start, end, kinds) if one else np.arange(start, end) for one, start, end in layouts]
            batch = batch._replace(horizons=kernels.upload(torch.from_numpy(np.concatenate(parts))))
        return batch

    def _group_parts(self) -> tuple["array[int]", "array[int]", "array[int]"]:
        """`slots`, `block_starts` and `block_ids`."""
        slots, block_starts, block_ids = array("q"), array("q"), array("q")
        for index, group in enumerate(self._plan.groups):
            if group.holds_states:
                block_starts.extend(range(len(block_ids), len(block_ids) + 2 * len(self._parts[-1]), 2))
                self._add_states(slots, block_ids)
            else:
                tables = self._add_token_slots(slots, index, self._padding_page * group.blocks_per_page)
                block_starts.fromlist(list(accumulate(map(len, tables), initial=len(block_ids))))
                block_ids.frombytes(b"".join(tables))
        return slots, block_starts, block_ids

    def _add_token_slots(self, slots: "array[int]", group: int, padding_block: int) -> "list[array[int]]":
        """Returns the block tables."""
        size, num_decodes = self._plan.block_size, self._num_decodes
        tables = [chunk[0].block_table.block_ids[group] for chunk in self._chunks]
        decodes = zip(tables[:num_decodes], self._parts[1], strict=False)
        slots.fromlist([blocks[position // size] * size + position % size for blocks, position in decodes])
        for blocks, (_, start, end, _) in zip(tables[num_decodes:], self._chunks[num_decodes:], strict=True):
            for first in range(start - start % size, end, size):
                shift = blocks[first // size] * size - first
                slots.extend(range(shift + max(start, first), shift + min(end, first + size)))
        slots.fromlist([padding_block * size] * self._num_padding)
        return tables + [array("q", [padding_block])] * self._num_padding

    def _add_states(self, slots: "array[int]", block_ids: "array[int]") -> None:
        """As `StateCache` describes them."""
        last_table, parent_rows = None, 0
        for sequence, start, end, _ in self._chunks:
            table = sequence.block_table
            kept, own = table.states, table.state_slot
            if table is last_table:  # a draft token
                block_ids[parent_rows] += 1
                block_ids.fromlist([NO_STATE, 0])
            else:
                block_ids.fromlist([kept.get(start, own) if start else NO_STATE, end - start])
                last_table, parent_rows = table, len(block_ids) - 1
            if end - start > 1:
                slots.extend(map(kept.get, range(start + 1, end), repeat(NO_STATE)))
            slots.append(kept.get(end, own))
        block_ids.fromlist([NO_STATE, 1] * self._num_padding)
        slots.fromlist([NO_STATE] * self._num_padding)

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
