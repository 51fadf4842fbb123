"""Which of a model's layers each stage of a pipeline holds."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from tercet.runtime.errors import StartupError


@dataclass(frozen=True)
class Stage:
    """The first stage holds the embedding and the head too, and the last one the final norm."""

    index: int = 0
    count: int = 1
    sizes: tuple[int, ...] = ()  # the layers of each stage, if the operator has chosen

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    @property
    def share(self) -> float:
        """Roughly, of the model's weights."""
        return self.sizes[self.index] / sum(self.sizes) if self.sizes else 1 / self.count

    def layers(self, num_layers: int, can_start: Callable[[int], bool]) -> range:
        """`can_start` says whether a layer, with those after it, needs nothing from before but the residual stream."""
        if self.count == 1:
            return range(num_layers)
        allowed = [index for index in range(1, num_layers) if can_start(index)]
        if len(allowed) < self.count - 1:
            why = "" if len(allowed) == num_layers - 1 else ", since some use what earlier ones compute"
            raise StartupError(
                f"This model's {num_layers} layers cannot make {self.count} stages{why}; "
                f"set --pipeline-parallel-size to {len(allowed) + 1}{' or less' if allowed else ''}."
            )
        starts = self._chosen_starts(num_layers, allowed) if self.sizes else self._even_starts(num_layers, allowed)
        return range(*[0, *starts, num_layers][self.index : self.index + 2])

    def _even_starts(self, num_layers: int, allowed: list[int]) -> list[int]:
        """Where the layers do not divide, the first stage is among those that get fewer."""
        starts: list[int] = []
        for stage in range(1, self.count):
            free = allowed[: len(allowed) - (self.count - 1 - stage)]  # the later stages need a start each
            even = num_layers * stage // self.count
            starts.append(min((abs(start - even), start) for start in free)[1])
            allowed = allowed[allowed.index(starts[-1]) + 1 :]
        return starts

    def _chosen_starts(self, num_layers: int, allowed: list[int]) -> list[int]:
        *starts, total = accumulate(self.sizes)
        if total != num_layers:
            raise StartupError(f"--pipeline-layers adds up to {total}; make that the model's {num_layers}.")
        if refused := set(starts).difference(allowed):
            raise StartupError(
                f"--pipeline-layers starts a stage at layer {min(refused)}, which uses what an earlier one computes; "
                f"start each at one of: {', '.join(map(str, allowed))}."
            )
        return starts
