"""The functions that follow a linear layer."""

import math

from tercet_worker.kernels.cpu.simd.intrinsics import kernel
from tercet_worker.kernels.cpu.simd.vectors import Vector, exp, fma, maximum, splat

ACTIVATIONS = (None, "silu", "gelu_tanh", "gelu", "quick_gelu", "relu")
"""A kernel knows an activation by its index here."""
_GELU_TANH, _GELU, _QUICK_GELU, _RELU = map(ACTIVATIONS.index, ("gelu_tanh", "gelu", "quick_gelu", "relu"))
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Abramowitz and Stegun's formula 26.2.17 for the normal distribution's tail, which is within 7.5e-8.
_TAIL_P = 0.2316419
_TAIL = tuple(b / math.sqrt(2 * math.pi) for b in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530))


@kernel
def activate(x: Vector, activation: int) -> Vector:
    if activation == _GELU:
        return _gelu(x)
    if activation == _RELU:
        return maximum(splat(0.0), x)
    # The others are `x * sigmoid(something)`, since `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`.
    inner = x
    if activation == _GELU_TANH:
        inner = x * fma(x * x, splat(_GELU_CUBIC), splat(_GELU_LINEAR))
    elif activation == _QUICK_GELU:
        inner = x * splat(1.702)
    return x / (splat(1.0) + exp(splat(0.0) - inner))


@kernel
def _gelu(x: Vector) -> Vector:
    size = maximum(splat(0.0) - x, x)
    t = splat(1.0) / fma(size, splat(_TAIL_P), splat(1.0))
    series = splat(0.0)
    for coefficient in _TAIL:
        series = fma(series, t, splat(coefficient))
    return maximum(splat(0.0), x) - size * t * series * exp(x * x * splat(-0.5))
