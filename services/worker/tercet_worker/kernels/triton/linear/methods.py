"""Chooses how each matrix is multiplied. The first of each layout and shape is compared with its definition in every
way that it will be, which also compiles those kernels before a request needs them."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Gate, Matrix
from tercet_worker.kernels.quantized_weight import QuantizedWeight, Weight
from tercet_worker.kernels.triton.linear.packing import STEP, PackedWeight
from tercet_worker.kernels.triton.linear.products import DeviceWeight, Method, Products, height_of

_log = logging.getLogger(__name__)
_SAMPLED_OUTPUTS, _MANY_ROWS = 256, 300
_TOLERANCE = 0.03
"""Of the size of a sum and its terms. Rounding to bfloat16 makes a tenth of that."""

Methods = dict[float, Method]
"""By the most rows that each takes, ascending."""


def multiply(methods: Methods, x: Tensor, weight: DeviceWeight, bias: Tensor | None, gate: Gate | None) -> Tensor:
    rows, x = len(x), in_column_order(x, weight)
    return next(method for most, method in methods.items() if rows <= most).multiply(x, weight, bias, gate)


def in_column_order(x: Tensor, weight: DeviceWeight) -> Tensor:
    """Contiguous, and aligned as the kernels were compiled for."""
    if isinstance(weight, PackedWeight) and (inputs := weight.column_inputs) is not None:  # -1 picks the padding
        x = (functional.pad(x, (0, 1)) if len(inputs) > x.shape[1] else x)[:, inputs]
    return x.contiguous() if x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    weight: PackedWeight
    bias: Tensor | None
    methods: Methods

    def rows(self, products: Products, row_ids: Tensor) -> Tensor:
        rows, inputs = products.rows(self.weight, row_ids), self.weight.column_inputs
        return rows if inputs is None else rows[:, inputs.argsort()[-self.in_features :]]


class MethodChooser:
    def __init__(self, products: Products, dtype: torch.dtype, *, checks: bool, deterministic: bool) -> None:
        self._products, self._dtype, self._deterministic = products, dtype, deterministic
        self.checks = checks
        self._chosen: dict[Hashable, Methods | None] = {}
        self._warned: set[tuple[str, str]] = set()

    def matrix(
        self, weight: PackedWeight, parts: Sequence[QuantizedWeight], bias: Tensor | None, gate: Gate | None
    ) -> PackedMatrix | None:
        """`weight` is `parts`, packed. None means that no kernel gets it right."""
        weight = self._products.with_int4pack_scales(weight)
        if (key := (weight.layout, weight.rows, bias is None, gate)) not in self._chosen:
            self._chosen[key] = self._choose(weight, parts, bias, gate)
        methods, outputs = self._chosen[key], weight.rows // 2 if gate else weight.rows
        return PackedMatrix(parts[0].shape[1], outputs, gate, weight, bias, methods) if methods else None

    def for_plain(self, weight: Tensor, bias: Tensor | None, gate: Gate | None) -> Methods | None:
        if (key := (weight.shape, bias is None, gate)) not in self._chosen:
            self._chosen[key] = self._choose(weight, [weight], bias, gate)
        return self._chosen[key]

    def _choose(
        self, weight: DeviceWeight, parts: Sequence[Weight], bias: Tensor | None, gate: Gate | None
    ) -> Methods | None:
        candidates = self._products.candidates(weight)
        if not self.checks:
            return {most: methods[0] for most, methods in candidates.items()}
        what = weight.layout.description if isinstance(weight, PackedWeight) else "16-bit weights"
        general = candidates[math.inf][-1] if self._deterministic else None
        sample, verdicts = _Sample(self._products, parts, weight, bias, gate, self._dtype, general), {}

        def is_right(method: Method, most: float) -> bool:
            if (key := (method.name, method.tile, method.splits)) not in verdicts:
                rows = int(min(most - 1, _MANY_ROWS))  # so that a tile is partly filled
                verdicts[key] = self.passes(what, method.name, partial(sample.multiplies, method, rows))
            return verdicts[key]

        chosen = {}
        for most, methods in candidates.items():
            if method := next((method for method in methods if is_right(method, most)), None):
                chosen[most] = method
        if len(chosen) == len(candidates) and self.passes(what, "the embedding kernel", sample.looks_up):
            return chosen
        self.give_up(what)
        return None

    def passes(self, what: str, name: str, is_right: Callable[[], bool]) -> bool:
        try:
            if is_right():
                return True
            problem = "gives wrong results"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler's, or torch's for a card or a shape that it does not serve
            problem = f"does not run here ({type(error).__name__}: {str(error).strip()[-300:]})"
        self._warn(logging.WARNING, what, f"{name} {problem}, and is not used")
        return False

    def give_up(self, what: str) -> None:
        if self._deterministic:
            raise StartupError(f"The triton kernels fail on {what}; mend that, or drop --deterministic.")
        self._warn(logging.ERROR, what, "THE MUCH SLOWER REFERENCE KERNELS ARE USED")

    def _warn(self, level: int, what: str, message: str) -> None:
        if (key := (what, message)) not in self._warned:
            self._warned.add(key)
            _log.log(level, "For %s, %s.", *key)


class _Sample:
    """Some of a weight's rows by their definition, in the order of the codes' columns."""

    def __init__(
        self,
        products: Products,
        parts: Sequence[Weight],
        weight: DeviceWeight,
        bias: Tensor | None,
        gate: Gate | None,
        dtype: torch.dtype,
        general: Method | None,  # whose very bits every method must give
    ) -> None:
        self._products, self._weight, self._bias, self._gate = products, weight, bias, gate
        self._dtype, self._general = dtype, general
        device = weight.device if isinstance(weight, Tensor) else weight.arrays.low.device
        self._generator = torch.Generator(device).manual_seed(0)
        row_ids, values, first = [], [], 0
        for part in parts:
            height = part.shape[0]
            own = torch.linspace(0, height - 1, _SAMPLED_OUTPUTS, dtype=torch.float64).round().long().unique()
            if isinstance(part, Tensor):
                values.append(part[own.to(part.device)].float())
            else:
                values.append(replace(part, column_inputs=None)[own.to(part.codes.device)].dequantize())
            row_ids.append(first + own)
            first += height
        self._row_ids, self._values = torch.cat(row_ids).to(device), torch.cat(values).to(device)

    def multiplies(self, method: Method, rows: int) -> bool:
        x = self._activations(rows)
        expected = x @ self._values.T + (0 if self._bias is None else self._bias[self._row_ids])
        actual = self._multiply(method, x, None)
        size = expected.abs() + (x.square() @ self._values.square().T).sqrt()
        right = _close(actual[:, self._row_ids], expected, size)
        if self._gate:
            right &= _same(self._multiply(method, x, self._gate), self._products.act_and_mul(actual, self._gate))
        if self._general:
            x, general = self._general_product
            right &= _same(self._multiply(method, x[-rows:].clone(), None), general[-rows:])
            # Another order of sums changes few rounded results, so it takes many rows to show.
            copies = self._copies(method)
            right &= _same(self._multiply(method, x.repeat(copies, 1), None), general.repeat(copies, 1))
        return right

    def _copies(self, method: Method) -> int:
        """Of the general product's rows, so that some program of a persistent tile takes a second one."""
        if not (method.tile and method.tile.persistent):
            return 1
        across = math.ceil(height_of(self._weight) / method.tile.outputs)
        return math.ceil((self._products.card.num_sms // across + 1) * method.tile.rows / _MANY_ROWS)

    def looks_up(self) -> bool:
        if isinstance(self._weight, Tensor):
            return True
        return _close(self._products.rows(self._weight, self._row_ids), self._values, self._values.abs())

    def _multiply(self, method: Method, x: Tensor, gate: Gate | None) -> Tensor:
        return method.multiply(x.to(self._dtype), self._weight, self._bias, gate)

    @cached_property
    def _general_product(self) -> tuple[Tensor, Tensor]:
        assert self._general
        x = torch.randn(_MANY_ROWS, self._values.shape[1], generator=self._generator, device=self._values.device)
        return x, self._multiply(self._general, x, None)

    def _activations(self, rows: int) -> Tensor:
        """They round to FP8 exactly, by rows or by steps, so that one tolerance serves every method."""
        columns = self._values.shape[1]
        steps, random = math.ceil(columns / STEP), partial(torch.randint, generator=self._generator)
        whole = random(-7, 8, (rows, steps, STEP), device=self._values.device)
        whole[:, :, 0] = 7
        scales = 0.5 ** random(1, 5, (rows, steps, 1), device=self._values.device)
        return (whole * scales).flatten(1)[:, :columns].contiguous()


def _close(actual: Tensor, expected: Tensor, size: Tensor) -> bool:
    """A weight that is not finite is no fault of a kernel's."""
    return bool((((actual - expected).abs() <= _TOLERANCE * size + 1e-5) | ~size.to(actual.dtype).isfinite()).all())


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
