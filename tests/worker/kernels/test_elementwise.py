"""Each back end's elementwise operations, against float64 arithmetic."""

import pytest
import torch
from torch.nn import functional

from tercet_worker.kernels.operations.elementwise import Columns, ElementwiseOperations, Normalized
from tests.support.batches import make_batch

ROWS, WIDTH = 3, 1100  # more than one of Triton's blocks, and no multiple of any vector


@pytest.fixture
def operations(kernels):
    return kernels.operations(ElementwiseOperations)


def activations(kernels):
    x = (3 * torch.randn(ROWS, WIDTH)).to(kernels.device, kernels.activation_dtype)
    return x, x.cpu().double()


def assert_close(actual, expected):
    tolerance = 2 * torch.finfo(actual.dtype).eps + 1e-5
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=tolerance)


def test_add_has_the_bits_of_a_norms_addition(kernels, operations):
    (x, exact), (other, exact_other) = activations(kernels), activations(kernels)
    assert_close(operations.add(x, other, 0.3), 0.3 * (exact + exact_other))
    assert_close(operations.add(x, scale=-7), -7 * exact)
    _, total = kernels.rms_norm(x, torch.ones(WIDTH, device=kernels.device), 1e-6, other)
    assert torch.equal(operations.add(x, other), total)


def test_multiply(kernels, operations):
    (x, exact), (other, exact_other) = activations(kernels), activations(kernels)
    assert_close(operations.multiply(x, x, "relu"), exact.relu().square())
    gated = operations.multiply(Columns(x, 9, 70), Columns(other, 30, 70), "gelu_tanh")
    assert_close(gated, exact[:, 9:79] * functional.gelu(exact_other[:, 30:100], approximate="tanh"))
    assert_close(operations.multiply(x, Columns(other, 5, 1), "sigmoid"), exact * exact_other[:, 5:6].sigmoid())


def test_join(kernels, operations):
    (x, exact), weight = activations(kernels), torch.randn(21)
    joined = operations.join([Normalized(Columns(x, 40, 63), weight.to(kernels.device), 0.5), Columns(x, 3, 1090)])
    normalized = functional.rms_norm(exact[:, 40:103].unflatten(1, (3, 21)), [21], weight.double(), 0.5)
    assert_close(joined, torch.cat([normalized.flatten(1), exact[:, 3:1093]], dim=1))
    for part in (Columns(x, 1, WIDTH), Normalized(Columns(x, 0, 22), weight, 0.5)):
        with pytest.raises(ValueError, match="columns"):
            operations.join([part])


def test_what_depends_on_positions(kernels, operations):
    (x, exact), positions = activations(kernels), [9, 4, 5]
    batch = make_batch([([0], 9, 10), ([1], 4, 6)], device=kernels.device)
    factors, angles = torch.randn(10), torch.randn(10, 22)
    scaled = operations.scale_by_position(x, factors.to(kernels.device), batch)
    assert_close(scaled, exact * factors[positions, None])
    table = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)
    turned = torch.complex(*exact.view(ROWS, -1, 2, 22).unbind(2)) * (1j * angles[positions, None]).exp()
    assert_close(operations.rotate(x, table, batch), torch.stack([turned.real, turned.imag], dim=2).flatten(1))
