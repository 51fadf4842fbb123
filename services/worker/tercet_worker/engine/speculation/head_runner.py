"""Runs a decoder that has a draft head, and keeps the head's cache up to date with every step.

The head's keys and values are one more layer of the decoder's own blocks. Those that it makes of a token and of the
features before it lie in that token's slot, so a block depends on no later token, and is shared, evicted and computed
again like any other. Each block also keeps its last features, for the token that follows a cached prefix.
"""

from array import array
from collections import abc
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tercet_worker.engine.input_batch import upload_arrays
from tercet_worker.engine.model_runner import ModelRunner
from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk, Sequence
from tercet_worker.kernels.base import Batch, Forward, LatentCache, LayerCache, StateCache
from tercet_worker.kv_cache.block_table import BlockTable
from tercet_worker.models.draft_heads.base import DecoderWithHead

_MAX_GRAPH_SIZE = 128  # a step with more sequences is too busy to draft for


class HeadRow(NamedTuple):
    """One token for the head to go on from. Slots are counted along `block_ids`."""

    token_id: int
    position: int  # of the token, by which it is rotated
    slot: int  # for its own key and value
    last_visible: int  # it attends to the slots up to this one
    block_ids: "array[int]"


class HeadRunner(ModelRunner):
    @torch.inference_mode()
    def __init__(self, model: DecoderWithHead, config: SchedulerConfig, *, record: bool, graphs: bool) -> None:
        super().__init__(model, config, record=record, graphs=graphs)
        self.head, kernels, (*_, cache, block_ends) = model.head, model.kernels, self._caches
        assert isinstance(block_ends, StateCache)
        assert isinstance(cache, LayerCache | LatentCache)
        tensors = (cache.keys, cache.values) if isinstance(cache, LayerCache) else (cache.latents, cache.index_keys)
        self._blocks, self._block_ends = [one for one in tensors if one is not None], block_ends.states[0]
        self._write_cache: Forward = partial(self.head.write_cache, cache=cache)
        self._run_head: Forward = partial(self.head.forward, cache=cache)
        # The features at the end of each chunk of the last step, and their rows by the table and the end.
        self._chunk_ends = torch.zeros(0, self.head.hidden_size, device=kernels.device)
        self._chunk_rows: dict[tuple[BlockTable, int], int] = {}

        sizes = [size for size in self._graph_sizes if size <= _MAX_GRAPH_SIZE]
        most, padding_block = max(sizes, default=0), self._padding_page * self._plan.groups[0].blocks_per_page
        self._padding_row = HeadRow(0, 0, 0, 0, array("q", [padding_block]))
        self._head_buffer = self._buffer.new_zeros(2 + most * (7 + config.context_len // config.block_size))
        self._head_features = self._chunk_ends.new_zeros(most, self.head.hidden_size)
        self._head_graphs = {}
        for size in reversed(sizes):
            batch = self._head_batch([self._padding_row] * size, self._head_features[:size], self._head_buffer)
            self._head_graphs[size] = kernels.graph(partial(self._run_head, batch))
        if record and model.recordable:
            self._write_cache = kernels.capture(self._write_cache, config.max_rows)
            self._run_head = kernels.capture(self._run_head, config.max_running)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], previous: SamplerOutput | None = None) -> Tensor:
        batch, hidden, num_rows = self._run(chunks, previous)
        features = self._features_before(chunks, hidden[:, -self.head.hidden_size :])
        # The head never sees images or embeddings, only their features.
        token_ids = batch.token_ids if batch.embeds is None else batch.token_ids.clamp(min=0)
        self._write_cache(batch._replace(token_ids=token_ids, embeds=features, rotary_rows=None, horizons=None))
        return hidden[:num_rows]

    def can_draft(self, sequence: Sequence) -> bool:
        """Whether the last step computed the position before its last token."""
        return (sequence.block_table, len(sequence.token_ids) - 1) in self._chunk_rows

    @torch.inference_mode()
    def last_features(self, sequences: abc.Iterable[Sequence]) -> Tensor:
        rows = [self._chunk_rows[one.block_table, len(one.token_ids) - 1] for one in sequences]
        return self._chunk_ends[self._kernels.upload(torch.tensor(rows))]

    @torch.inference_mode()
    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        """The head's part of them."""
        origins, places = self._kernels.upload(torch.tensor([sources, targets]))
        for blocks in self._blocks:
            blocks[places] = blocks[origins]

    @torch.inference_mode()
    def run_head(self, rows: list[HeadRow], features: Tensor) -> tuple[Tensor, Tensor]:
        """The features to go on from, and the logits."""
        count = len(rows)
        if size := min((size for size in self._head_graphs if size >= count), default=0):
            self._head_features[:count] = features
            self._head_batch(rows + [self._padding_row] * (size - count), features, self._head_buffer)
            hidden = self._head_graphs[size]()[:count]
        else:
            hidden = self._run_head(self._head_batch(rows, features))
        return hidden.to(torch.float32, memory_format=torch.contiguous_format, copy=True), self.head.logits(hidden)

    def run_dummy_rows(self, count: int) -> None:
        """Nothing may be cached, as for any dummy request."""
        features = torch.zeros(count, self.head.hidden_size, device=self._kernels.device)
        self.run_head([HeadRow(0, 0, 0, 0, array("q", [0]))] * count, features)

    def _features_before(self, chunks: list[Chunk], features: Tensor) -> Tensor:
        """Of the position before each row's. Keeps those of this step that later ones will need."""
        size, row, chunk_rows, earlier = self._plan.block_size, 0, {}, self._chunk_rows
        arrays = [array("q") for _ in range(7)]
        last_rows, ending_rows, ended_blocks, edge_rows, edge_blocks, continuing_rows, continued_chunks = arrays
        for index, (sequence, start, end, _) in enumerate(chunks):
            table = sequence.block_table
            block_ids = table.block_ids[0]
            if start and start % size == 0:
                edge_rows.append(row)
                edge_blocks.append(block_ids[start // size - 1])
            elif type(sequence) is Sequence and (table, start) in earlier:  # a draft token follows the row above it
                continuing_rows.append(row)
                continued_chunks.append(earlier[table, start])
            for block in range(start // size, end // size):
                ending_rows.append(row + (block + 1) * size - 1 - start)
                ended_blocks.append(block_ids[block])
            row += end - start
            last_rows.append(row - 1)
            chunk_rows[table, end] = index
        last, ending, ended, edge, before_edge, continuing, continued = upload_arrays(self._kernels, arrays)
        before = features.roll(1, 0).float().contiguous()
        if ending_rows:  # first, since a sequence may go on from a block that another fills in this very step
            self._block_ends[ended] = features[ending].float()
        if edge_rows:
            before[edge] = self._block_ends[before_edge]
        if continuing_rows:
            before[continuing] = self._chunk_ends[continued]
        self._chunk_ends, self._chunk_rows = features[last].float(), chunk_rows
        return before

    def _head_batch(self, rows: list[HeadRow], features: Tensor, buffer: Tensor | None = None) -> Batch:
        """It has the first cache group alone, which is the head's."""
        size = self._plan.block_size
        parts = (
            [row.token_id for row in rows],
            [row.position for row in rows],
            [row.last_visible for row in rows],
            [row.block_ids[row.slot // size] * size + row.slot % size for row in rows],
            range(len(rows) + 1),
            accumulate((len(row.block_ids) for row in rows), initial=0),
            b"".join([row.block_ids for row in rows]),
        )
        token_ids, rotary_rows, positions, slots, row_starts, block_starts, block_ids = upload_arrays(
            self._kernels, [array("q", part) for part in parts], buffer
        )
        tables = row_starts, block_starts, block_ids
        return Batch(token_ids, positions, slots, *tables, features, len(rows), 1, rotary_rows=rotary_rows)
