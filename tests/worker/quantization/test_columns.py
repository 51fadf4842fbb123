"""Any range of a weight's inputs has exactly the values that it has in the whole."""

import pytest
import torch

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight
from tercet_worker.quantization.columns import take_inputs, with_group_index

ROWS, COLUMNS = 5, 1000


def random_groups(size, dtype=torch.float16):
    return Groups((1 + 14 * torch.rand(ROWS, -(-COLUMNS // size))).to(dtype), size)


def random_weight(*sizes, **fields):
    codes = torch.randint(16, (ROWS, COLUMNS), dtype=torch.uint8)
    return QuantizedWeight(codes, 4, tuple(map(random_groups, sizes)), **fields)


def act_order():
    weight = random_weight(128, zero_point=random_groups(128, torch.uint8))
    return with_group_index(weight, torch.randperm(COLUMNS) // 128, "g_idx")


KINDS = {
    "by row": lambda: random_weight(COLUMNS, zero_point=8),
    "zero points": lambda: random_weight(64, zero_point=random_groups(64, torch.uint8)),
    "two levels": lambda: random_weight(32, 256, offsets=(random_groups(32), random_groups(256))),
    "under one for the row": lambda: random_weight(16, COLUMNS),
    "act-order": act_order,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_range_of_inputs(kind):
    weight = KINDS[kind]()
    for start, stop in ((0, 500), (500, 1000), (256, 512), (333, 666), (999, 1000), (70, 75)):
        part = take_inputs(weight, start, stop)
        assert torch.equal(part.dequantize(), weight.dequantize()[:, start:stop])
        assert part.codes.shape[1] < stop - start + 256


def test_groups_that_an_index_makes_uneven_or_empty():
    weight, index = random_weight(128, zero_point=8), torch.randint(7, (COLUMNS,))
    expected = (weight.codes.float() - 8) * weight.scales[0].values[:, index]
    assert torch.equal(with_group_index(weight, index, "g_idx").dequantize(), expected)
