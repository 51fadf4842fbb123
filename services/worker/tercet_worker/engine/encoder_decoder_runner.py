"""Runs a model whose sequences start with an encoder's rows. Those only go into the cache, for cross-attention."""

import torch
from torch import Tensor

from tercet_worker.engine.input_batch import InputBatch
from tercet_worker.engine.model_runner import ModelRunner, PendingStep
from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk
from tercet_worker.models.base import EncoderDecoderModel


class EncoderDecoderRunner(ModelRunner):
    def __init__(self, model: EncoderDecoderModel, config: SchedulerConfig, *, record: bool, graphs: bool) -> None:
        super().__init__(model, config, record=record, graphs=graphs)
        self._write_cross_cache, self._encoder_rows = model.write_cross_cache, model.encoder_rows

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], previous: SamplerOutput | None = None) -> Tensor:
        for chunk in chunks:
            if chunk.start < (edge := self._first_token(chunk)):
                inputs = InputBatch([chunk._replace(end=min(chunk.end, edge))], self._plan)
                embeds = self.encoder_cache.get_embeds(*inputs.embed_ids[0])
                self._write_cross_cache(inputs.upload(self._kernels)._replace(embeds=embeds), self._caches)
        tokens = self._of_tokens(chunks)
        return super().forward(tokens, previous) if tokens else torch.empty(0)

    def postprocess(self, chunks: list[Chunk], hidden: Tensor) -> PendingStep:
        pending = super().postprocess(self._of_tokens(chunks), hidden)
        pending.chunks = chunks
        return pending

    def _first_token(self, chunk: Chunk) -> int:
        return self._encoder_rows if chunk.sequence.layout else 0  # a dummy request has no window

    def _of_tokens(self, chunks: list[Chunk]) -> list[Chunk]:
        cut = (one if one.start >= (edge := self._first_token(one)) else one._replace(start=edge) for one in chunks)
        return [chunk for chunk in cut if chunk.start < chunk.end]
