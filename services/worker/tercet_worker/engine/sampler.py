"""From logits to tokens and logprobs.

Penalties are a function of a sequence's tokens, with nothing remembered between steps, so resuming needs no replay.
Sums and exponentials are left to the kernels. What torch does here is exact or correctly rounded, value by value, and
so cannot depend on the batch.
"""

import hashlib
import math
import struct
from collections import abc

import numpy as np
import torch
from torch import Tensor

from tercet_worker.engine.messages import GuideError, TokenLogprobs
from tercet_worker.engine.scheduler import Result
from tercet_worker.engine.sequence import Sequence
from tercet_worker.kernels.base import NO_TOKEN, Draw, Kernels

# Any positive repetition penalty is valid; beyond these it would only turn logits into infinities.
_PENALTY_RANGE = 1e-20, 1e20
_NO_TOKEN_LEFT = "no token could be chosen: the constraints exclude them all, or the model's output is not finite"


def uniform(seed: int, choice_index: int, position: int) -> float:
    """The random number, in [0, 1), that decides one token."""
    digest = hashlib.blake2b(struct.pack("<qQQ", seed, choice_index, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def sample(kernels: Kernels, logits: Tensor, sequences: list[Sequence]) -> list[Result]:
    """The next token of each sequence. `logits` is float32 `[sequences, vocabulary]`, and is overwritten."""
    reporting = [row for row, sequence in enumerate(sequences) if sequence.request.sampling.logprobs is not None]
    logprobs = dict(zip(reporting, kernels.log_softmax(logits[reporting]), strict=True)) if reporting else {}
    draws, masks, errors = [], {}, {}
    for row, sequence in enumerate(sequences):
        request, sampling = sequence.request, sequence.request.sampling
        mask = None
        if guide := request.guide:
            try:
                guide.follow(sequence.token_ids[sequence.num_prompt + guide.num_followed :])
                mask = guide.mask()
            except GuideError as error:
                errors[row] = str(error)
        if mask:
            masks[row] = mask.bits
        _adjust(
            logits, row, sequence, may_end=sequence.num_output >= sampling.min_tokens or bool(mask and mask.must_end)
        )
        number = uniform(request.seed, request.choice_index, sequence.num_output)
        draws.append(Draw(sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, number))

    if masks:
        kernels.restrict(logits, list(masks), bytearray().join(masks.values()))

    results = []
    for row, token_id in enumerate(kernels.sample(logits, draws)):
        if token_id == NO_TOKEN or row in errors:
            results.append(Result(error=errors.get(row, _NO_TOKEN_LEFT)))
        elif row in logprobs:
            sampling = sequences[row].request.sampling
            results.append(
                Result(token_id, report(logprobs[row], token_id, sampling.logprobs, sampling.logprob_token_ids))
            )
        else:
            results.append(Result(token_id))
    return results


def report(logprobs: Tensor, token_id: int, count: int | None, named: abc.Sequence[int] = ()) -> TokenLogprobs:
    """One token's logprob, then those of the `named` tokens or else of the `count` likeliest."""
    token_ids, ranks = [token_id, *named], [int((logprobs > logprobs[token_id]).sum()) + 1]
    if named:  # all their ranks from one pass over the vocabulary
        edges, order = logprobs[token_ids[1:]].sort()
        at_most = torch.bucketize(logprobs, edges).bincount(minlength=len(named)).cumsum(0)
        ranks += (len(logprobs) + 1 - at_most[order.argsort()]).tolist()
    elif count:
        token_ids += logprobs.topk(min(count, len(logprobs))).indices.tolist()
        ranks += range(1, len(token_ids))
    return TokenLogprobs(token_ids, logprobs[token_ids].tolist(), ranks)


def _adjust(logits: Tensor, row: int, sequence: Sequence, *, may_end: bool) -> None:
    """Bias, penalties and bans, in vLLM's order. Most rows have none, and cost no tensor operation."""
    sampling, device = sequence.request.sampling, logits.device
    if sampling.logit_bias:
        bias = torch.tensor(list(sampling.logit_bias.values()), dtype=logits.dtype, device=device)
        logits[row, list(sampling.logit_bias)] += bias
    if sampling.repetition_penalty != 1:
        penalty = min(max(sampling.repetition_penalty, _PENALTY_RANGE[0]), _PENALTY_RANGE[1])
        token_ids = np.array(sequence.token_ids)  # one that repeats is written the same value again
        seen = torch.from_numpy(token_ids[token_ids >= 0]).to(device)
        values = logits[row, seen]
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and sequence.num_output:
        tokens, counts = np.unique(sequence.token_ids[sequence.num_prompt :], return_counts=True)
        penalties = (sampling.frequency_penalty * counts + sampling.presence_penalty).astype(np.float32)
        logits[row, torch.from_numpy(tokens).to(device)] -= torch.from_numpy(penalties).to(device)
    if sampling.allowed_token_ids:
        allowed = torch.from_numpy(np.array(sampling.allowed_token_ids)).to(device)
        values = logits[row, allowed]
        logits[row] = -math.inf
        logits[row, allowed] = values
    banned = [word[-1] for word in sampling.bad_words if _would_complete(sequence, word)]
    if not may_end:
        banned += sampling.stop_token_ids
    if banned:
        logits[row, banned] = -math.inf


def _would_complete(sequence: Sequence, word: abc.Sequence[int]) -> bool:
    """Whether the output ends with all of the word but its last token."""
    before, tokens = len(word) - 1, sequence.token_ids
    return before <= sequence.num_output and all(tokens[-back] == word[-1 - back] for back in range(1, before + 1))
