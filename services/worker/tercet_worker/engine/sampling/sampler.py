"""Draws each sequence's next token. Nothing waits for the device until the results are asked for."""

import hashlib
import struct
from collections import defaultdict

import torch
from torch import Tensor

from tercet_worker.engine.sampling import logprobs
from tercet_worker.engine.sampling.logits_processor import LogitsProcessor
from tercet_worker.engine.sequence import ChunkResult, Sequence
from tercet_worker.kernels.base import NO_TOKEN, Kernels, SamplingMetadata
from tercet_worker.structured_output.base import Guide, GuideError, Mask

_new = tuple.__new__  # quicker than calling a named tuple's class, as in the scheduler
_NO_TOKEN_LEFT = "no token could be chosen: the constraints exclude them all, or the model's output is not finite"


def uniform(seed: int, choice_index: int, position: int) -> float:
    """The random number, in [0, 1), that decides one token."""
    digest = hashlib.blake2b(struct.pack("<qQQ", seed, choice_index, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


class SamplerOutput:
    """The next token of each sequence. `logits` is float32 `[sequences, vocabulary]`, and is overwritten."""

    def __init__(self, kernels: Kernels, logits: Tensor, sequences: list[Sequence]) -> None:
        self.rows = {sequence: row for row, sequence in enumerate(sequences)}
        self._errors: dict[int, str] = {}
        processor, metadata, masks = LogitsProcessor(logits.shape[1]), [], {}
        logprob_rows = defaultdict[tuple[int, tuple[int, ...]], list[int]](list)
        for row, sequence in enumerate(sequences):
            request, sampling = sequence.request, sequence.request.sampling
            if mask := self._mask(row, sequence, request.guide) if request.guide else None:
                masks[row] = mask.bits
            if sampling.needs_logits_processor:
                processor.add(row, sequence, must_end=mask is not None and mask.must_end)
            number = sampling.temperature and uniform(request.seed, request.choice_index, sequence.num_output)
            metadata.append(
                _new(SamplingMetadata, (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, number))
            )
            if sampling.logprobs is not None:
                logprob_rows[sampling.logprobs, tuple(sampling.logprob_token_ids)].append(row)

        # Logprobs are the model's own, so they are taken before the logits change.
        groups = [(wanted, rows, kernels.upload(torch.tensor(rows))) for wanted, rows in logprob_rows.items()]
        tables = [kernels.log_softmax(logits[index]) for _, _, index in groups]
        processor.apply(kernels, logits)
        if masks:
            kernels.apply_token_bitmask(logits, list(masks), bytearray().join(masks.values()))
        self.token_ids = kernels.sample(logits, metadata)
        self._wait_for_tokens = kernels.download(self.token_ids)
        self._logprobs = [
            (rows, logprobs.gather_logprobs(kernels, table, self.token_ids[index], *wanted))
            for (wanted, rows, index), table in zip(groups, tables, strict=True)
        ]

    def results(self) -> list[ChunkResult]:
        by_row = {row: one for rows, wait in self._logprobs for row, one in zip(rows, wait(), strict=True)}
        return [
            ChunkResult(error=self._errors.get(row, _NO_TOKEN_LEFT))
            if token_id == NO_TOKEN or row in self._errors
            else _new(ChunkResult, (token_id, by_row.get(row), (), "", b""))
            for row, token_id in enumerate(self._wait_for_tokens())
        ]

    def _mask(self, row: int, sequence: Sequence, guide: Guide) -> Mask | None:
        try:
            guide.accept_tokens(sequence.token_ids[sequence.num_prompt + guide.num_accepted :])
            return guide.mask()
        except GuideError as error:
            self._errors[row] = str(error)
            return None
