"""The rules under which Whisper was trained to write times: around each segment of text, and never going back."""

import math
from collections.abc import Sequence

from torch import Tensor

from tercet_worker.engine.messages import TimestampRules


def apply(logits: Tensor, rules: TimestampRules, output: Sequence[int]) -> None:
    """To one sequence's row, in place."""
    first = rules.first_token_id
    text, times = logits[:first], logits[first:]
    text[rules.no_timestamps_token_id] = -math.inf
    if not output:
        text[:] = times[rules.max_initial_index + 1 :] = -math.inf
        return
    latest = next((token_id - first for token_id in reversed(output) if token_id >= first), -1)
    if output[-1] < first:
        times[: latest + 1] = -math.inf
    elif len(output) > 1 and output[-2] < first:  # a segment has ended, so the next one opens or the reply ends
        text[: rules.eos_token_id] = times[:latest] = -math.inf
    else:
        times[:] = -math.inf
        return
    # Neighbouring times share the probability of one event, and together compete with the likeliest other token.
    text.masked_fill_(times.logsumexp(0) > text.max(), -math.inf)
