"""From logits to tokens. The work is only queued on the device; nothing waits until the results are asked for."""

import hashlib
import struct
from collections import defaultdict

import torch
from torch import Tensor

from tercet_worker.engine import logprobs
from tercet_worker.engine.logits_processor import LogitsProcessor
from tercet_worker.engine.messages import Guide, GuideError, Mask
from tercet_worker.engine.scheduler import Result
from tercet_worker.engine.sequence import Sequence
from tercet_worker.kernels.base import NO_TOKEN, Kernels, SamplingMetadata

_new = tuple.__new__  # quicker than calling a named tuple's class, as in the scheduler
_NO_TOKEN_LEFT = "no token could be chosen: the constraints exclude them all, or the model's output is not finite"


def uniform(seed: int, choice_index: int, position: int) -> float:
    """The random number, in [0, 1), that decides one token."""
    digest = hashlib.blake2b(struct.pack("<qQQ", seed, choice_index, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


class Sampled:
    """The next token of each sequence. `logits` is float32 `[sequences, vocabulary]`, and is overwritten."""

    def __init__(self, kernels: Kernels, logits: Tensor, sequences: list[Sequence]) -> None:
        self.rows = {sequence: row for row, sequence in enumerate(sequences)}
        self._errors: dict[int, str] = {}
        adjustments, draws, masks = LogitsProcessor(logits.shape[1]), [], {}
        reporting = defaultdict[tuple[int, tuple[int, ...]], list[int]](list)
        for row, sequence in enumerate(sequences):
            request, sampling = sequence.request, sequence.request.sampling
            if mask := self._mask(row, sequence, request.guide) if request.guide else None:
                masks[row] = mask.bits
            if sampling.adjusted:
                adjustments.add(row, sequence, must_end=mask is not None and mask.must_end)
            number = sampling.temperature and uniform(request.seed, request.choice_index, sequence.num_output)
            draws.append(
                _new(SamplingMetadata, (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, number))
            )
            if sampling.logprobs is not None:
                reporting[sampling.logprobs, tuple(sampling.logprob_token_ids)].append(row)

        # Logprobs are the model's own, so they are taken before the logits change.
        groups = [(wanted, rows, kernels.upload(torch.tensor(rows))) for wanted, rows in reporting.items()]
        tables = [kernels.log_softmax(logits[index]) for _, _, index in groups]
        adjustments.apply(kernels, logits)
        if masks:
            kernels.apply_token_bitmask(logits, list(masks), bytearray().join(masks.values()))
        self.token_ids = kernels.sample(logits, draws)
        self._tokens = kernels.download(self.token_ids)
        self._reports = [
            (rows, logprobs.report(kernels, table, self.token_ids[index], *wanted))
            for (wanted, rows, index), table in zip(groups, tables, strict=True)
        ]

    def results(self) -> list[Result]:
        reports = {row: report for rows, wait in self._reports for row, report in zip(rows, wait(), strict=True)}
        return [
            Result(error=self._errors.get(row, _NO_TOKEN_LEFT))
            if token_id == NO_TOKEN or row in self._errors
            else _new(Result, (token_id, reports.get(row), (), "", b""))
            for row, token_id in enumerate(self._tokens())
        ]

    def _mask(self, row: int, sequence: Sequence, guide: Guide) -> Mask | None:
        try:
            guide.follow(sequence.token_ids[sequence.num_prompt + guide.num_followed :])
            return guide.mask()
        except GuideError as error:
            self._errors[row] = str(error)
            return None
