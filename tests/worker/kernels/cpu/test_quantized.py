"""The kernels on packed weights, against `dequantize()` and a plain model of how activations are rounded."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tercet_worker.kernels.base import NO_ADAPTER
from tercet_worker.kernels.cpu.backend import CpuKernels
from tests.support.batches import make_batch
from tests.worker.kernels.cpu.formats import ALL_FORMATS, FORMATS, product, random_weight, shuffled, with_extremes

COLUMNS = 640  # more than two slabs, and no whole number of a K-quant's blocks


@pytest.fixture(scope="module")
def cpu():
    kernels = CpuKernels(torch.float32, threads=2)
    yield kernels
    kernels.close()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_close(result, expected):
    """To float32's own error. One activation that is rounded the wrong way is fifty times as far off."""
    bound = 4e-6 * expected.abs().amax(1, keepdim=True)
    assert result.shape == expected.shape
    assert ((result - expected).abs() <= bound).all(), ((result - expected).abs() / bound).max()


def batch_of(rows, **fields):
    return make_batch([(list(range(-(-rows // 16))), 0, rows)], **fields)


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_row_is_right_and_has_the_same_bits_among_any_others(cpu, name):
    weight, bias, x = random_weight(name, 71, COLUMNS), torch.randn(71), torch.randn(200, COLUMNS)
    x[:, ::97] *= 30
    matrix = cpu.matrix(weight, bias)
    together = cpu.linear(x, matrix)
    assert_close(together, product(x, weight, ALL_FORMATS[name].rounded_by) + bias)
    for rows in (*range(1, 15), 96, 97):
        assert torch.equal(cpu.linear(x[rows : 2 * rows], matrix), together[rows : 2 * rows]), rows


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_embed_gives_the_rows_of_the_table(cpu, name):
    weight, embeds = shuffled(random_weight(name, 71, COLUMNS), unused=9), torch.randn(2, COLUMNS - 9)
    batch = batch_of(73, token_ids=[-1, -2, *range(71)])._replace(embeds=embeds)
    assert_close(cpu.embed(cpu.matrix(weight), batch), torch.cat([embeds, weight.dequantize()]))


@pytest.mark.parametrize("name", FORMATS)
def test_the_largest_codes_and_activations_do_not_saturate(cpu, name):
    weight, x = with_extremes(random_weight(name, 20, COLUMNS), torch.randn(10, COLUMNS))
    matrix = cpu.matrix(weight)
    for rows in (2, 10):
        assert_close(cpu.linear(x[:rows], matrix), product(x[:rows], weight, FORMATS[name].rounded_by))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "int8 by row", "E4M3 by block"])
@pytest.mark.parametrize("rows", [8, 20])
def test_extreme_activations_stay_in_their_row(cpu, name, rows):
    weight, x = random_weight(name, 40, COLUMNS), torch.randn(rows, COLUMNS)
    matrix = cpu.matrix(weight)
    before = cpu.linear(x, matrix)
    x[0, 5], x[1, -1], x[2, 300], x[3], x[4] = math.nan, math.inf, -math.inf, 0, 1e-44
    x[5] *= 1e30
    x[6, :256] = 0
    out = cpu.linear(x, matrix)
    assert not out[:3].isfinite().any()
    assert not out[3].any()
    assert out[4].abs().max() < 1e-30
    assert_close(out[5:7], product(x[5:7], weight, FORMATS[name].rounded_by))
    assert torch.equal(out[7:], before[7:])


@pytest.mark.parametrize(("name", "size"), [("Q4_0", 32), ("Q6_K", 16), ("int8 by row", 32), ("E4M3 by block", None)])
@pytest.mark.parametrize(("outputs", "columns"), [(1, 129), (17, 203), (130, 257)])
def test_any_shape_and_any_order_of_columns(cpu, name, size, outputs, columns):
    plain = random_weight(name, 2 * outputs, columns)[::2]
    for weight in (plain, shuffled(plain), shuffled(plain, unused=20)):
        x = torch.randn(11, weight.shape[1])
        assert_close(cpu.linear(x, cpu.matrix(weight)).T, product(x, weight, size).T)


def parts_named(names, heights):
    """And a function that gives their product."""
    parts = [
        torch.randn(height, COLUMNS) / 9 if name == "plain" else random_weight(name.lstrip("~"), height, COLUMNS)
        for name, height in zip(names, heights, strict=True)
    ]
    parts = [shuffled(part) if name.startswith("~") else part for name, part in zip(names, parts, strict=True)]

    def multiply(x, name, part):
        return (
            x.double() @ part.double().T if name == "plain" else product(x, part, FORMATS[name.lstrip("~")].rounded_by)
        )

    return parts, lambda x: torch.cat([multiply(x, *pair) for pair in zip(names, parts, strict=True)], 1)


STACKS = [("Q4_0",) * 3, ("Q4_K", "Q4_K", "Q6_K"), ("Q8_0", "plain", "NVFP4"), ("~AWQ", "~AWQ", "AWQ")]


@pytest.mark.parametrize("names", STACKS, ids=" ".join)
@pytest.mark.parametrize("gate", [None, "silu"])
def test_stacked_parts_with_adapters_run_at_once_and_recorded(cpu, names, gate):
    (parts, multiply), bias = parts_named(names, (37, 110, 3)), torch.randn(150)
    matrix, table = cpu.matrix(parts, bias, gate), torch.randn(30, COLUMNS)
    lora, adapters = cpu.new_lora(matrix, 16, 2), [(torch.randn(16, COLUMNS) / 9, torch.randn(150, 16)) for _ in "ab"]
    for slot, adapter in enumerate(adapters):
        cpu.load_lora(lora, slot, *adapter)
    packed_table = cpu.matrix(table)

    def forward(batch):
        return cpu.lora_linear(cpu.embed(packed_table, batch), matrix, lora, batch)

    recorded = cpu.capture(forward, 30)
    for rows in (30, 1, 7):
        x, slots = table[:rows], torch.arange(rows) // 2 % 3 + NO_ADAPTER
        expected = multiply(x) + bias
        for slot, (lora_a, lora_b) in enumerate(adapters):
            expected += (slots == slot)[:, None] * (x.double() @ lora_a.double().T @ lora_b.double().T)
        if gate:
            expected = functional.silu(expected[:, :75]) * expected[:, 75:]
        batch = batch_of(rows, token_ids=list(range(rows)))._replace(adapter_slots=slots)
        assert_close(out := forward(batch), expected)
        assert torch.equal(recorded(batch), out)
        assert torch.equal(cpu.linear(x, matrix)[slots < 0], out[slots < 0])


@pytest.mark.parametrize("names", STACKS, ids=" ".join)
def test_stacked_parts_take_an_activation_and_serve_as_a_table(cpu, names):
    (parts, multiply), x = parts_named(names, (37, 20, 3)), torch.randn(3, COLUMNS)
    matrix, rows = cpu.matrix(parts), [part if torch.is_tensor(part) else part.dequantize() for part in parts]
    assert_close(cpu.linear(x, matrix, "relu"), multiply(x).relu())
    assert_close(cpu.embed(matrix, batch_of(60, token_ids=list(range(60)))), torch.cat(rows))


@pytest.mark.parametrize("name", FORMATS)
def test_packed_weights_are_about_as_small_as_their_file(cpu, name):
    assert cpu.matrix(random_weight(name, 64, 4096)).nbytes < 1.05 * 64 * 4096 * FORMATS[name].bits_on_disk / 8


def test_weights_that_fit_no_layout_are_widened_with_one_warning(cpu, caplog):
    weight = random_weight("groups of 3", 32, 30)
    weight = replace(weight, codes=weight.codes // 2, bits=3)
    assert [cpu.matrix(weight).nbytes for _ in range(2)] == [4 * 32 * 30] * 2
    [warning] = caplog.messages
    assert "3-bit int weights in groups of 3" in warning


def test_parts_of_unlike_widths_are_refused(cpu):
    with pytest.raises(ValueError, match="cannot be stacked"):
        cpu.matrix([random_weight("Q4_0", 4, 64), random_weight("Q4_0", 4, 128)])
