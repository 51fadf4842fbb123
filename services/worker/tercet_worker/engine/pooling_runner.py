"""As `Runner`, for a model whose prompts end in vectors."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tercet_worker.config import PoolingParams
from tercet_worker.engine.input_batch import InputBatch
from tercet_worker.engine.model_runner import ModelRunnerBase, PendingStep
from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk
from tercet_worker.kernels.base import Forward
from tercet_worker.kv_cache.tensors import allocate_kv_cache
from tercet_worker.models.base import PoolingModel


class PoolingRunner(ModelRunnerBase):
    @torch.inference_mode()
    def __init__(self, model: PoolingModel, config: SchedulerConfig, *, record: bool) -> None:
        self._model, self._block_size = model, config.block_size
        cache = allocate_kv_cache(model.kernels, model.cache_specs, config.block_size, config.num_blocks)
        self._forward: Forward = partial(model, cache=cache)
        if record and model.recordable:
            self._forward = model.kernels.capture(self._forward, config.max_num_batched_tokens)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], previous: SamplerOutput | None = None) -> Tensor:
        batch = InputBatch(chunks, self._block_size, self._model.short_rotary).upload(self._model.kernels)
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
