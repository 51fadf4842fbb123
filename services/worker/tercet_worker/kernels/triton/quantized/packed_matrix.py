"""Makes matrices of quantized weights. The first of each layout and shape is compared with `dequantize()` in every way
that it will be multiplied, which also compiles those kernels before a request needs them."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Matrix
from tercet_worker.kernels.quantized_weight import QuantizedWeight
from tercet_worker.kernels.triton.quantized.packing import STEP, Layout, PackedWeight
from tercet_worker.kernels.triton.quantized.products import Method, Products

_log = logging.getLogger(__name__)
_SAMPLED_OUTPUTS, _MANY_ROWS = 256, 300
_TOLERANCE = 0.03
"""Of the size of a sum and its terms. Rounding to bfloat16 makes a tenth of that."""

Methods = dict[float, Method]
"""By the most rows that each takes, ascending."""


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    weight: PackedWeight
    bias: Tensor | None
    methods: Methods

    def multiply(self, x: Tensor) -> Tensor:
        if (inputs := self.weight.column_inputs) is not None:  # -1 picks the padding
            x = (functional.pad(x, (0, 1)) if len(inputs) > self.in_features else x)[:, inputs]
        method = next(method for most, method in self.methods.items() if len(x) <= most)
        return method.multiply(x.contiguous(), self.weight, self.bias)

    def rows(self, products: Products, row_ids: Tensor) -> Tensor:
        rows, inputs = products.rows(self.weight, row_ids), self.weight.column_inputs
        return rows if inputs is None else rows[:, inputs.argsort()[-self.in_features :]]


class MethodChooser:
    def __init__(self, products: Products, dtype: torch.dtype, *, checks: bool, deterministic: bool) -> None:
        self._products, self._dtype, self._deterministic = products, dtype, deterministic
        self.checks = checks
        self._chosen: dict[tuple[Layout, int, bool], Methods | None] = {}
        self._warned: set[tuple[str, str]] = set()

    def matrix(
        self, weight: PackedWeight, parts: Sequence[QuantizedWeight], bias: Tensor | None
    ) -> PackedMatrix | None:
        """`weight` is `parts`, packed. None means that no kernel gets it right."""
        weight, key = self._products.with_int4pack_scales(weight), (weight.layout, weight.rows, bias is None)
        if key not in self._chosen:
            self._chosen[key] = self._choose(weight, parts, bias)
            if self._chosen[key] is None:
                self._give_up(weight.layout)
        methods = self._chosen[key]
        return PackedMatrix(parts[0].shape[1], weight.rows, None, weight, bias, methods) if methods else None

    def _choose(self, weight: PackedWeight, parts: Sequence[QuantizedWeight], bias: Tensor | None) -> Methods | None:
        candidates = self._products.candidates(weight)
        if not self.checks:
            return {most: methods[0] for most, methods in candidates.items()}
        sample = _Sample(parts, weight, bias, self._dtype)
        passes, chosen = partial(self._passes, weight.layout), {}
        for most, methods in candidates.items():
            rows = _MANY_ROWS if most == math.inf else int(most) - 1  # so that a tile is partly filled
            right = (method for method in methods if passes(method.name, partial(sample.multiplies, method, rows)))
            if (method := next(right, None)) is None:
                return None
            chosen[most] = method
        embeds = passes("the embedding kernel", partial(sample.looks_up, self._products))
        return chosen if embeds else None

    def _passes(self, layout: Layout, name: str, is_right: Callable[[], bool]) -> bool:
        try:
            if is_right():
                return True
            problem = "gives wrong results"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler's, or torch's for a card or a shape that it does not serve
            problem = f"does not run here ({type(error).__name__}: {str(error).strip()[-300:]})"
        self._warn(logging.WARNING, layout, f"{name} {problem}, and is not used")
        return False

    def _give_up(self, layout: Layout) -> None:
        if self._deterministic:
            raise StartupError(f"The triton kernels fail on {layout.description}; mend that, or drop --deterministic.")
        self._warn(logging.ERROR, layout, "THE MUCH SLOWER REFERENCE KERNELS ARE USED")

    def _warn(self, level: int, layout: Layout, message: str) -> None:
        if (key := (layout.description, message)) not in self._warned:
            self._warned.add(key)
            _log.log(level, "For %s, %s.", *key)


class _Sample:
    """Some of a weight's rows by their definition, in the order of the codes' columns."""

    def __init__(
        self, parts: Sequence[QuantizedWeight], weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self._weight, self._bias, self._dtype, device = weight, bias, dtype, weight.arrays.low.device
        self._generator = torch.Generator().manual_seed(0)
        row_ids, values, first = [], [], 0
        for part in parts:
            height = len(part.codes)
            some = torch.randint(height, (_SAMPLED_OUTPUTS,), generator=self._generator)
            own = torch.cat([some, torch.tensor([0, height - 1])]).unique()
            values.append(replace(part, column_inputs=None)[own.to(part.codes.device)].dequantize())
            row_ids.append(first + own)
            first += height
        self._row_ids, self._values = torch.cat(row_ids).to(device), torch.cat(values).to(device)

    def multiplies(self, method: Method, rows: int) -> bool:
        x = self._activations(rows)
        expected = x @ self._values.T + (0 if self._bias is None else self._bias[self._row_ids])
        actual = method.multiply(x.to(self._dtype), self._weight, self._bias)[:, self._row_ids]
        return _close(actual, expected, expected.abs() + (x.square() @ self._values.square().T).sqrt())

    def looks_up(self, products: Products) -> bool:
        return _close(products.rows(self._weight, self._row_ids), self._values, self._values.abs())

    def _activations(self, rows: int) -> Tensor:
        """They round to FP8 exactly, by rows or by steps, so that one tolerance serves every method."""
        layout = self._weight.layout
        whole = torch.randint(-7, 8, (rows, layout.steps, STEP), generator=self._generator)
        whole[:, :, 0] = 7
        scales = 0.5 ** torch.randint(1, 5, (rows, layout.steps, 1), generator=self._generator)
        return (whole * scales).flatten(1)[:, : layout.columns].contiguous().to(self._values.device)


def _close(actual: Tensor, expected: Tensor, size: Tensor) -> bool:
    return bool(((actual - expected).abs() <= _TOLERANCE * size + 1e-5).all())
