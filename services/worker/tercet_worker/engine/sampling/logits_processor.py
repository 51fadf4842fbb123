"""Bias, penalties and bans, in vLLM's order, each as one tensor operation for all the rows that have it.

They are a function of a sequence's tokens, with nothing remembered between steps, so resuming needs no replay. What
torch does here is exact or correctly rounded, value by value, and so cannot depend on the batch.
"""

import math
from collections import abc

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tercet_worker.engine.messages import TimestampRules
from tercet_worker.engine.sampling import timestamps
from tercet_worker.engine.sequence import Sequence
from tercet_worker.kernels.base import Kernels

# Any positive repetition penalty is valid; beyond these it would only turn logits into infinities.
_PENALTY_RANGE = 1e-20, 1e20


class _Entries:
    """Indices into the flattened logits, with a value for each."""

    def __init__(self) -> None:
        self.indices: list[NDArray[np.int64]] = []
        self._values: list[NDArray[np.float32]] = []

    def add(self, first: int, token_ids: ArrayLike, values: ArrayLike = 0.0) -> None:
        self.indices.append(first + np.asarray(token_ids, np.int64))
        self._values.append(np.broadcast_to(np.asarray(values, np.float32), self.indices[-1].shape))

    def upload(self, kernels: Kernels) -> tuple[Tensor, Tensor]:
        indices, values = (torch.from_numpy(np.concatenate(parts)) for parts in (self.indices, self._values))
        return kernels.upload(indices), kernels.upload(values)


class LogitsProcessor:
    """Most rows have none, and cost nothing."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._bias, self._repetition, self._presence, self._banned = (_Entries() for _ in range(4))
        self._allowed: dict[int, bytes] = {}  # by row, a bit for each token, so that a long list takes no more room
        self._timed: list[tuple[int, TimestampRules, abc.Sequence[int]]] = []

    def add(self, row: int, sequence: Sequence, *, must_end: bool) -> None:
        """`must_end`: a grammar allows nothing but an end, which neither `min_tokens` nor a list may then forbid."""
        sampling, first = sequence.request.sampling, row * self._vocab_size
        if sampling.logit_bias:
            self._bias.add(first, list(sampling.logit_bias), list(sampling.logit_bias.values()))
        if sampling.repetition_penalty != 1:
            seen = np.array(sequence.token_ids)  # one that repeats is written the same value again
            self._repetition.add(first, seen[seen >= 0], np.clip(sampling.repetition_penalty, *_PENALTY_RANGE))
        if (sampling.frequency_penalty or sampling.presence_penalty) and sequence.num_output:
            tokens, counts = np.unique(sequence.token_ids[sequence.num_prompt :], return_counts=True)
            self._presence.add(first, tokens, sampling.frequency_penalty * counts + sampling.presence_penalty)
        if must_end:
            return
        if sampling.allowed_token_ids:
            allowed = np.zeros(self._vocab_size, bool)
            allowed[np.asarray(sampling.allowed_token_ids)] = True
            self._allowed[row] = np.packbits(allowed, bitorder="little").tobytes()
        banned = _completing(sequence, sampling.bad_words, sequence.num_output)
        banned += _completing(sequence, sampling.banned_sequences, len(sequence.token_ids))
        if sequence.num_output < sampling.min_tokens:
            banned += sampling.stop_token_ids
        if not sequence.num_output:
            banned += sampling.banned_first_token_ids
        if sampling.timestamps:
            self._timed.append((row, sampling.timestamps, sequence.token_ids[sequence.num_prompt :]))
        if banned:
            self._banned.add(first, banned)

    def apply(self, kernels: Kernels, logits: Tensor) -> None:
        flat = logits.view(-1)
        if self._bias.indices:
            indices, bias = self._bias.upload(kernels)
            flat[indices] += bias
        if self._repetition.indices:
            indices, penalties = self._repetition.upload(kernels)
            values = flat[indices]
            flat[indices] = torch.where(values > 0, values / penalties, values * penalties)
        if self._presence.indices:
            indices, penalties = self._presence.upload(kernels)
            flat[indices] -= penalties
        if self._allowed:
            kernels.apply_token_bitmask(logits, list(self._allowed), bytearray().join(self._allowed.values()))
        if self._banned.indices:
            flat.index_fill_(0, self._banned.upload(kernels)[0], -math.inf)
        for row, rules, output in self._timed:  # each alone, since they take a sum
            timestamps.apply(logits[row], rules, output)


def _completing(sequence: Sequence, words: abc.Iterable[abc.Sequence[int]], reach: int) -> list[int]:
    """The last token of each word whose others end the sequence, within its last `reach` tokens."""
    tokens = sequence.token_ids
    return [
        word[-1]
        for word in words
        if not (before := len(word) - 1)
        or (before <= reach and all(tokens[-back] == word[-1 - back] for back in range(1, before + 1)))
    ]
