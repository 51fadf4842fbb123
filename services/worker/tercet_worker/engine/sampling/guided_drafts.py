"""A guide cannot take a token back, so the row of a draft token is sampled only once that token has been drawn."""

from typing import NamedTuple

import torch
from torch import Tensor

from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.sequence import Chunk, ChunkResult
from tercet_worker.kernels.base import Kernels


class GuidedDrafts(NamedTuple):
    kernels: Kernels
    indices: list[int]  # of their chunks in the step
    logits: Tensor  # a row for each

    @torch.inference_mode()
    def sample(self, chunks: list[Chunk], results: list[ChunkResult]) -> None:
        """Fill in their `results`, one token of every sequence at a time. Those after a wrong token stay empty."""
        kernels, rows = self.kernels, {index: row for row, index in enumerate(self.indices)}
        while drawn := [at for at in rows if results[at - 1].token_id == chunks[at].sequence.token_ids[-1]]:
            logits = self.logits[kernels.upload(torch.tensor([rows.pop(at) for at in drawn]))]
            sampled = SamplerOutput(kernels, logits, [chunks[at].sequence for at in drawn])
            for at, result in zip(drawn, sampled.results(), strict=True):
                results[at] = result
