"""Reads the attention masks that a model asks transformers for, which a paged cache can follow only as windows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

MaskRows = Callable[..., Tensor]
"""`sdpa_mask`, given all but the rows and the columns that are wanted."""


def _mask_with_rule(**settings: Any) -> Tensor:
    settings |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Any = sdpa_mask(**settings)
    mask.tercet_rows = partial(sdpa_mask, **settings)
    return mask  # type: ignore[no-any-return]


@contextmanager
def built_for(attention: str) -> Iterator[None]:
    """Meanwhile, models with that attention build masks, which `rule_of` can extend to any length."""
    AttentionMaskInterface.register(attention, _mask_with_rule)
    try:
        yield
    finally:
        del AttentionMaskInterface._global_mapping[attention]


def rule_of(mask: object) -> MaskRows | None:
    return getattr(mask, "tercet_rows", None)


def window_of(rule: MaskRows, length: int) -> int | None:
    """How many tokens each of `length` sees, or 0 for all before it. None if the mask is of another shape."""

    def row(position: int) -> Tensor:
        return rule(q_length=1, q_offset=position, kv_length=length).flatten().cpu()

    window, positions = int(row(length - 1).sum()), torch.arange(length)
    for position in {0, length // 3, length // 2, max(length - 2, 0), length - 1}:
        if not torch.equal(row(position), (positions <= position) & (positions > position - window)):
            return None
    return 0 if window == length else window
