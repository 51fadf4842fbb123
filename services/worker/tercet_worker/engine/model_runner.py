"""Computes a step in two halves, `forward` and `postprocess`. Both only queue work on the device."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tercet_worker.config import PoolingParams
from tercet_worker.engine.encoder_cache import EncoderCache
from tercet_worker.engine.input_batch import InputBatch
from tercet_worker.engine.messages import TokenLogprobs
from tercet_worker.engine.sampling import logprobs
from tercet_worker.engine.sampling.guided_drafts import GuidedDrafts
from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk, ChunkResult, DraftSequence
from tercet_worker.kernels.base import Batch, Cache, Forward
from tercet_worker.kv_cache.tensors import allocate_kv_cache
from tercet_worker.lora.manager import LoraManager
from tercet_worker.models.base import CausalModel, Model, PoolingModel

_PROMPT_LOGPROBS_ROWS = 64
"""Prompt rows whose logits exist at one time. A whole chunk's could be gigabytes."""
_MAX_GRAPH_SIZE = 512


def allocate_caches(model: Model, config: SchedulerConfig) -> list[Cache]:
    """With one more page than the scheduler gives out, for padding."""
    return allocate_kv_cache(model.kernels, model.cache_specs, config.cache_plan, config.num_pages + 1)


def _capture_sizes(config: SchedulerConfig) -> list[int]:
    """Close enough together that padding a step to the next costs little."""
    most = min(config.max_running, _MAX_GRAPH_SIZE)
    return [*(size for size in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if size < most), most]


@dataclass
class PendingStep:
    """A step that the device may still be working on."""

    chunks: list[Chunk] = field(default_factory=list)
    sampled: SamplerOutput | None = None
    guided_drafts: GuidedDrafts | None = None
    prompt_logprobs: dict[int, list[Callable[[], list[TokenLogprobs]]]] = field(default_factory=dict)  # by chunk
    pooled: dict[int, bytes] = field(default_factory=dict)  # likewise

    def results(self) -> list[ChunkResult]:
        """One for each chunk. This waits for the device."""
        found = dict(zip(self.sampled.rows, self.sampled.results(), strict=True)) if self.sampled else {}
        results = [found.get(chunk.sequence) or ChunkResult() for chunk in self.chunks]
        if self.guided_drafts:
            self.guided_drafts.sample(self.chunks, results)
        for index, parts in self.prompt_logprobs.items():
            results[index] = results[index]._replace(prompt_logprobs=tuple(score for wait in parts for score in wait()))
        for index, values in self.pooled.items():
            results[index] = ChunkResult(pooled=values)
        return results


class ModelRunnerBase(ABC):
    """A runner writes to the cache and changes nothing else, so a step can be run again, unless it updates states."""

    @abstractmethod
    def forward(self, chunks: list[Chunk], previous: SamplerOutput | None = None) -> Tensor:
        """Hidden states, valid until the next call. Chunks of one row should come first.

        `previous` has the tokens of the step that is in flight, which the sequences do not have yet.
        """

    @abstractmethod
    def postprocess(self, chunks: list[Chunk], hidden: Tensor) -> PendingStep:
        """Sample or pool. No earlier step may be in flight, since penalties and grammars go by a sequence's tokens."""

    def execute(self, chunks: list[Chunk]) -> list[ChunkResult]:
        """Both halves, and the wait for their results."""
        return self.postprocess(chunks, self.forward(chunks)).results()


class ModelRunner(ModelRunnerBase):
    @torch.inference_mode()
    def __init__(self, model: CausalModel, config: SchedulerConfig, *, record: bool, graphs: bool) -> None:
        self._model, self._kernels, self._plan = model, model.kernels, config.cache_plan
        self._padding_page, self._caches = config.num_pages, allocate_caches(model, config)
        model.reserve_rows(config.max_rows)
        self._forward: Forward = partial(model, cache=self._caches)
        self._graph_sizes = _capture_sizes(config) if graphs and model.graphable else []
        self._graphs: dict[tuple[int, bool], Callable[[], Tensor]] = {}  # by size, and whether any row has an adapter
        self.encoder_cache, self._loras = EncoderCache(model), LoraManager(model, config.max_loras)
        buffer_len = InputBatch.buffer_len(max(self._graph_sizes, default=0), self._plan, config.context_len)
        self._buffer = torch.zeros(buffer_len, dtype=torch.int64, device=self._kernels.device)
        for size in reversed(self._graph_sizes):  # the largest first, so that the others fit in the memory that it took
            for has_lora in (True, False) if config.max_loras else (False,):
                inputs = InputBatch([], self._plan, model.short_rotary, [] if has_lora else None, model.media)
                inputs.pad(size, self._padding_page)
                self._graphs[size, has_lora] = self._kernels.graph(
                    partial(self._forward, inputs.upload(self._kernels, None, self._buffer))
                )
        if record and model.recordable:
            self._forward = self._kernels.capture(self._forward, config.max_rows)

    @property
    def caches(self) -> list[Cache]:
        return self._caches

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], previous: SamplerOutput | None = None) -> Tensor:
        _, hidden, num_rows = self._run(chunks, previous)
        return hidden[:num_rows]

    def _run(self, chunks: list[Chunk], previous: SamplerOutput | None) -> tuple[Batch, Tensor, int]:
        """The batch, the model's result for it, and how many of their rows are not padding."""
        adapters = [chunk.sequence.request.adapter for chunk in chunks] if self._loras.num_slots else []
        model = self._model
        inputs = InputBatch(chunks, self._plan, model.short_rotary, self._loras.activate(adapters), model.media)
        if inputs.only_decodes and (index := bisect_left(self._graph_sizes, inputs.num_rows)) < len(self._graph_sizes):
            inputs.pad(self._graph_sizes[index], self._padding_page)
            batch = model.prepare(inputs.upload(self._kernels, previous, self._buffer))
            return batch, self._graphs[self._graph_sizes[index], inputs.has_lora](), inputs.num_rows
        batch = inputs.upload(self._kernels, previous)
        if inputs.embed_ids:
            embeds = torch.cat([self.encoder_cache.get_embeds(*ids) for ids in inputs.embed_ids])
            batch = batch._replace(embeds=embeds / model.embedding_scale)
        return batch, self._forward(model.prepare(batch)), inputs.num_rows

    @torch.inference_mode()
    def postprocess(self, chunks: list[Chunk], hidden: Tensor) -> PendingStep:
        pending, ends = PendingStep(chunks), list(accumulate(chunk.end - chunk.start for chunk in chunks))
        if wanted := [index for index, chunk in enumerate(chunks) if chunk.samples and not chunk.sequence.finished]:
            last = hidden
            if later := [at for at in wanted if type(one := chunks[at][0]) is DraftSequence and one.request.guide]:
                wanted = sorted({*wanted}.difference(later))
            if len(wanted) < ends[-1]:
                last = hidden[self._kernels.upload(torch.tensor([ends[index] - 1 for index in wanted + later]))]
            logits = self._model.logits(last).contiguous()
            if later:
                logits, rest = logits.split([len(wanted), len(later)])
                pending.guided_drafts = GuidedDrafts(self._kernels, later, rest)
            pending.sampled = SamplerOutput(self._kernels, logits, [chunks[index].sequence for index in wanted])
        for index, chunk in enumerate(chunks):
            if chunk.start < chunk.sequence.num_prompt and chunk.sequence.unscored and not chunk.sequence.finished:
                first_row = ends[index] - (chunk.end - chunk.start)
                pending.prompt_logprobs[index] = self._prompt_logprobs(chunk, hidden[first_row:])
        return pending

    def _prompt_logprobs(self, chunk: Chunk, hidden: Tensor) -> list[Callable[[], list[TokenLogprobs]]]:
        kernels, sequence, parts = self._kernels, chunk.sequence, []
        count, stop = sequence.request.sampling.prompt_logprobs or 0, min(sequence.unscored.stop, chunk.end)
        for start in range(sequence.unscored.start, stop, _PROMPT_LOGPROBS_ROWS):
            end = min(start + _PROMPT_LOGPROBS_ROWS, stop)
            table = kernels.log_softmax(self._model.logits(hidden[start - chunk.start : end - chunk.start]))
            following = kernels.upload(torch.tensor(sequence.token_ids[start + 1 : end + 1]))
            parts.append(logprobs.gather_logprobs(kernels, table, following, count))
        return parts


class PoolingRunner(ModelRunnerBase):
    """For a model whose prompts end in vectors rather than tokens."""

    @torch.inference_mode()
    def __init__(self, model: PoolingModel, config: SchedulerConfig, *, record: bool) -> None:
        self._model, self._plan = model, config.cache_plan
        self._forward: Forward = partial(model, cache=allocate_caches(model, config))
        if record and model.recordable:
            self._forward = model.kernels.capture(self._forward, config.max_num_batched_tokens)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], previous: SamplerOutput | None = None) -> Tensor:
        batch = InputBatch(chunks, self._plan, self._model.short_rotary).upload(self._model.kernels)
        return self._forward(self._model.prepare(batch, [_pooling_params(chunk) for chunk in chunks]))

    @torch.inference_mode()
    def postprocess(self, chunks: list[Chunk], hidden: Tensor) -> PendingStep:
        starts = list(accumulate((chunk.end - chunk.start for chunk in chunks), initial=0))
        ending = {
            index: (range(starts[index], starts[index + 1]), _pooling_params(chunk))
            for index, chunk in enumerate(chunks)
            if chunk.end == chunk.sequence.num_prompt
        }
        if not ending:
            return PendingStep(chunks)
        outputs = [output.flatten() for output in self._model.pooler.forward(hidden, list(ending.values()))]
        parts = torch.cat(outputs).cpu().split(list(map(len, outputs)))  # one wait for the device, not one for each
        return PendingStep(chunks, pooled={at: part.numpy().tobytes() for at, part in zip(ending, parts, strict=True)})


def _pooling_params(chunk: Chunk) -> PoolingParams:
    return chunk.sequence.request.pooling or PoolingParams()
