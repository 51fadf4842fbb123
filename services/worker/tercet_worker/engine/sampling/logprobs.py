"""Reads the logprobs that callers asked for out of whole rows of them, without waiting for the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tercet_worker.engine.messages import TokenLogprobs
from tercet_worker.kernels.base import Kernels


def gather_logprobs(
    kernels: Kernels, logprobs: Tensor, token_ids: Tensor, count: int, named: Sequence[int] = ()
) -> Callable[[], list[TokenLogprobs]]:
    """For each row: its own token, then the `named` tokens or else the `count` likeliest. Call the result to wait."""
    rows, ids = len(logprobs), token_ids.clamp(min=0)[:, None]
    ranks = (logprobs > logprobs.gather(1, ids)).sum(1, keepdim=True) + 1
    if named:  # all their ranks from one pass over the vocabulary
        others = kernels.upload(torch.tensor(named)).expand(rows, -1)
        edges, order = logprobs.gather(1, others).sort()
        places = torch.searchsorted(edges, logprobs)
        at_most = places.new_zeros(rows, len(named) + 1).scatter_add_(1, places, places.new_ones(1).expand_as(places))
        other_ranks = logprobs.shape[1] + 1 - at_most.cumsum(1).gather(1, order.argsort())
    else:
        others = logprobs.topk(min(count, logprobs.shape[1])).indices
        other_ranks = torch.arange(1, others.shape[1] + 1, device=ids.device).expand(rows, -1)
    ids = torch.cat([ids, others], dim=1)
    columns = [
        kernels.download(part) for part in (ids, logprobs.gather(1, ids), torch.cat([ranks, other_ranks], dim=1))
    ]
    return lambda: list(map(TokenLogprobs, *(column() for column in columns)))
