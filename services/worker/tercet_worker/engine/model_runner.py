"""Computes a step in two halves, forward and finish. Both only queue work on the device."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tercet_worker.engine import logprobs
from tercet_worker.engine.encoder_cache import EncoderCache
from tercet_worker.engine.inputs import Inputs
from tercet_worker.engine.messages import TokenLogprobs
from tercet_worker.engine.sampler import Sampled
from tercet_worker.engine.scheduler import Result, SchedulerConfig
from tercet_worker.engine.sequence import Chunk
from tercet_worker.kernels.base import Forward
from tercet_worker.kv_cache.tensors import allocate_kv_cache
from tercet_worker.lora.slots import AdapterSlots
from tercet_worker.models.base import CausalModel

_SCORED_ROWS = 64
"""Prompt rows whose logits exist at one time. A whole chunk's could be gigabytes."""
_LARGEST_GRAPH = 512


def graph_sizes(config: SchedulerConfig) -> list[int]:
    """Close enough together that padding a step to the next costs little."""
    most = min(config.max_running, _LARGEST_GRAPH)
    return [*(size for size in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if size < most), most]


@dataclass
class Launched:
    """A step that the device may still be working on."""

    chunks: list[Chunk] = field(default_factory=list)
    sampled: Sampled | None = None
    scores: dict[int, list[Callable[[], list[TokenLogprobs]]]] = field(default_factory=dict)  # by chunk
    pooled: dict[int, bytes] = field(default_factory=dict)  # likewise

    def results(self) -> list[Result]:
        """Waits for it."""
        found = dict(zip(self.sampled.rows, self.sampled.results(), strict=True)) if self.sampled else {}
        results = [found.get(chunk.sequence) or Result() for chunk in self.chunks]
        for index, parts in self.scores.items():
            results[index] = results[index]._replace(prompt_logprobs=tuple(score for wait in parts for score in wait()))
        for index, values in self.pooled.items():
            results[index] = Result(pooled=values)
        return results


class ModelRunner:
    """Writes to the cache and changes nothing else, so a step can be run again."""

    @torch.inference_mode()
    def __init__(self, model: CausalModel, config: SchedulerConfig, *, record: bool, graphs: bool) -> None:
        self._model, self._kernels, self._block_size = model, model.kernels, config.block_size
        self._spare_block = config.num_blocks
        cache = allocate_kv_cache(model.kernels, model.cache_specs(), config.block_size, config.num_blocks + 1)
        self._forward: Forward = partial(model, cache=cache)
        self._sizes = graph_sizes(config) if graphs and model.graphable else []
        self._graphs: dict[tuple[int, bool], Callable[[], Tensor]] = {}  # by size, and whether adapters apply
        self._given_rows, self._adapter_slots = EncoderCache(model), AdapterSlots(model, config.max_loras)
        most = max(self._sizes, default=0)
        room = 2 + most * (8 + config.context_len // config.block_size)
        self._buffer = torch.zeros(room, dtype=torch.int64, device=self._kernels.device)
        for size in reversed(self._sizes):  # the largest first, so that the others fit in the memory that it took
            for adapted in (True, False) if config.max_loras else (False,):
                inputs = Inputs([], self._block_size, model.short_rotary, [] if adapted else None)
                inputs.pad(size, self._spare_block)
                self._graphs[size, adapted] = self._kernels.graph(
                    partial(self._forward, inputs.upload(self._kernels, None, self._buffer))
                )
        if record and model.recordable:
            self._forward = self._kernels.capture(self._forward, config.max_num_batched_tokens)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], previous: Sampled | None = None) -> Tensor:
        """Hidden states, valid until the next call. Chunks of one row should come first."""
        inputs = Inputs(chunks, self._block_size, self._model.short_rotary, self._adapter_slots.of(chunks))
        if inputs.only_decodes and (place := bisect_left(self._sizes, inputs.rows)) < len(self._sizes):
            inputs.pad(self._sizes[place], self._spare_block)
            inputs.upload(self._kernels, previous, self._buffer)
            return self._graphs[self._sizes[place], inputs.adapted]()[: inputs.rows]
        batch = inputs.upload(self._kernels, previous)
        if (given := inputs.given(self._given_rows)) is not None:
            batch = batch._replace(embeds=given / self._model.embedding_scale)
        return self._forward(batch)

    @torch.inference_mode()
    def finish(self, chunks: list[Chunk], hidden: Tensor) -> Launched:
        """Samples. Every earlier step must be settled, since penalties and grammars go by a sequence's tokens."""
        launched, ends = Launched(chunks), list(accumulate(chunk.end - chunk.start for chunk in chunks))
        if wanted := [index for index, chunk in enumerate(chunks) if chunk.samples and not chunk.sequence.done]:
            last = hidden
            if len(wanted) < ends[-1]:
                last = hidden[self._kernels.upload(torch.tensor([ends[index] - 1 for index in wanted]))]
            logits = self._model.logits(last).contiguous()
            launched.sampled = Sampled(self._kernels, logits, [chunks[index].sequence for index in wanted])
        for index, chunk in enumerate(chunks):
            if chunk.start < chunk.sequence.num_prompt and chunk.sequence.unscored and not chunk.sequence.done:
                launched.scores[index] = self._score_prompt(chunk, hidden[ends[index] - (chunk.end - chunk.start) :])
        return launched

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[Callable[[], list[TokenLogprobs]]]:
        kernels, sequence, parts = self._kernels, chunk.sequence, []
        count, stop = sequence.request.sampling.prompt_logprobs or 0, min(sequence.unscored.stop, chunk.end)
        for start in range(sequence.unscored.start, stop, _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, stop)
            table = kernels.log_softmax(self._model.logits(hidden[start - chunk.start : end - chunk.start]))
            following = kernels.upload(torch.tensor(sequence.token_ids[start + 1 : end + 1]))
            parts.append(logprobs.report(kernels, table, following, count))
        return parts
