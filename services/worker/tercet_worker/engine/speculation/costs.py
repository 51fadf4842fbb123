"""What a step's parts cost, in units of the time that it takes to read the weights."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class CostModel:
    """A step takes a fixed time, to read the weights, and some more for each row."""

    rows_per_step: float  # so many rows cost as much again as the fixed time
    margin: float  # what speculating at all costs, in tokens
    # For each token that a row attends to, what one value of a query and one of a key cost, in weights read.
    query_weight: float = 0.0
    key_weight: float = 0.0
    expert_share: float = 0.0  # of the weights that one row reads, those in routed experts
    expert_chance: float = 1.0  # that a row goes to a given expert

    def step_time(self, rows: int) -> float:
        experts_read = (1 - (1 - self.expert_chance) ** rows) / self.expert_chance  # in units of one row's
        return 1 + rows / self.rows_per_step + self._new_experts_time * (experts_read - 1)

    def row_time(self, rows: int) -> float:
        """Of one more. It must read those of its experts that no other row has."""
        return 1 / self.rows_per_step + self._new_experts_time * (1 - self.expert_chance) ** rows

    @property
    def _new_experts_time(self) -> float:
        """Beyond the arithmetic, which goes on while they are read."""
        return self.expert_share * (1 - 1 / self.rows_per_step)


CPU_COSTS = CostModel(6, 0.1, 0.5, 0.5)
# Measured with 4-bit and FP8 weights. 8-bit integers take twice as long to read, so for them it is on the safe side.
CPU_QUANTIZED_COSTS = CostModel(4, 0.1, 1.5, 1.5)
# A step with draft tokens cannot overlap its neighbours. Attention there costs only the reading of keys and values.
GPU_COSTS = CostModel(100, 0.3, 0, 2)


class AttentionCost:
    """Of one row. Each row attends to the whole context, so on a long one a draft token costs nearly a whole step."""

    def __init__(self, per_token: float = 0.0, windows: Iterable[int] = (), states: float = 0.0) -> None:
        """`per_token` is for one layer. `windows` has how many tokens each layer sees, or 0 for all. `states` is what
        the recurrent layers cost together, which each row updates and writes out."""
        self._states = states
        self._layers = [(window, count * per_token) for window, count in Counter(windows).items()]

    def __call__(self, length: int) -> float:
        return self._states + sum(cost * min(length, window or length) for window, cost in self._layers)
