"""Quantized matrices on the Triton kernels, against `dequantize()` in float64.

The interpreter stands in for each kind of card. A real card runs as itself.
"""

import logging
import math
from dataclasses import replace

import pytest
import torch

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import NO_ADAPTER
from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertOperations
from tercet_worker.kernels.quantized_weight import Groups, widen
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.kernels.triton.linear import methods, packing, products
from tercet_worker.kernels.triton.linear.tiles import Card
from tests.support.batches import make_batch
from tests.support.models import DEVICE, needs_gpu
from tests.worker.gpu.formats import FORMATS, UNUSUAL, random_weight

ON_A_GPU = DEVICE.type == "cuda"
A100, L4, H100 = (8, 0), (8, 9), (9, 0)
needs_fp8 = pytest.mark.skipif(ON_A_GPU and torch.cuda.get_device_capability() < L4, reason="needs a GPU with FP8")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_fallback(caplog):
    """A kernel that failed its check would be replaced, and the answers would still be right."""
    yield
    assert [record.message for record in caplog.get_records("call") if record.name.startswith("tercet")] == []


def make_kernels(card=H100, dtype=torch.bfloat16, *, checks=False, kind=TritonKernels, **options):
    kernels = kind(DEVICE, dtype, card=None if ON_A_GPU else Card(card, 8), **options)
    kernels.chooser.checks = checks
    return kernels


def activations(kernels, rows, columns):
    return torch.randn(rows, columns).to(DEVICE, kernels.dtype)


def assert_product(actual, x, weights, bias=None, roundings=3):
    """Each error is measured against the terms of its own sum, so that no row or column can hide behind another."""
    x, values = x.cpu().double(), widen(weights, torch.float64)
    expected = x @ values.T + (0 if bias is None else bias)
    size = expected.abs() + (x.square() @ values.square().T).sqrt()
    assert actual.shape == expected.shape
    assert ((actual.cpu() - expected).abs() / size).max() < roundings * torch.finfo(actual.dtype).eps


def assert_embeds(kernels, matrix, weights):
    expected = widen(weights, torch.float32)
    token_ids = torch.randperm(len(expected))[:45].tolist()
    out = kernels.embed(matrix, make_batch([([0, 1, 2], 0, len(token_ids))], device=DEVICE, token_ids=token_ids))
    # A card subtracts an offset with one rounding fewer, which moves a few values to their neighbour.
    torch.testing.assert_close(out.cpu().float(), expected[token_ids], rtol=torch.finfo(out.dtype).eps, atol=1e-7)
    assert (out.cpu() == expected[token_ids].to(out.dtype)).float().mean() > 0.999


def shuffled(weight, unused=0):
    """As GPTQ's act-order leaves it, with `unused` columns that belong to another rank."""
    return replace(weight, column_inputs=(torch.randperm(weight.codes.shape[1]) - unused).clamp(min=-1))


@pytest.mark.parametrize(
    ("card", "dtype"), [(A100, torch.float16), (H100, torch.bfloat16)], ids=["float16", "bfloat16"]
)
@pytest.mark.parametrize("name", FORMATS | UNUSUAL)
def test_every_format_in_a_shape_that_nothing_divides(name, card, dtype):
    kernels, weight, bias = make_kernels(card, dtype), random_weight(name, 45, 301), torch.randn(45).to(dtype)
    matrix, x = kernels.matrix(weight, bias), activations(kernels, 7, 301)
    assert_product(kernels.linear(x, matrix), x, weight, bias)
    assert_embeds(kernels, matrix, weight)


@pytest.mark.parametrize(("card", "rows"), [(A100, 1), (A100, 33), (H100, 17), (H100, 130), (H100, 257)])
@pytest.mark.parametrize(("name", "biased"), [("W8A8", True), ("AWQ", False)])
def test_every_tile_with_split_columns_and_widening(name, biased, card, rows, monkeypatch):
    if rows > 256 and not ON_A_GPU:
        monkeypatch.setattr(products, "_SCRATCH_BYTES", 100_000)  # for 32 rows at a time
    kernels, weight = make_kernels(card), random_weight(name, 70, 1100)
    bias, x = torch.randn(70).bfloat16() if biased else None, activations(kernels, rows, 1100)
    assert_product(kernels.linear(x, kernels.matrix(weight, bias)), x, weight, bias)


@needs_gpu
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_in_the_shape_of_a_model(name, no_fallback):
    kernels, weight = make_kernels(checks=True), random_weight(name, 8448, 4096)  # more than the scratch memory holds
    matrix, some = kernels.matrix(weight), torch.arange(0, 8448, 17)
    for rows in (1, 5, 16, 17, 64, 128, 129, 256, 257, 2048):
        x, in_fp8 = activations(kernels, rows, 4096), name.startswith("FP8") and rows > 128
        assert_product(kernels.linear(x, matrix)[:, some], x, weight[some], roundings=25 if in_fp8 else 3)


@pytest.mark.parametrize(
    ("name", "stored_bits"),
    [
        *[("W8A8", 8), ("W4A16", 4.125), ("AWQ", 4 + 20 / 128), ("FP8 by block", 8), ("NVFP4", 4.5), ("MXFP4", 4.25)],
        *[("Q8_0", 8.5), ("Q4_0", 4.5), ("Q5_1", 6), ("IQ4_NL", 4.5), ("Q2_K", 2.625), ("Q3_K", 3.4375)],
        *[("Q4_K", 4.5), ("Q5_K", 5.5), ("Q6_K", 6.5625)],
    ],
)
def test_a_matrix_is_about_as_small_as_its_file(name, stored_bits):
    matrix = make_kernels().matrix(random_weight(name, 16, 4096))
    has_int4pack_scales = matrix.weight.int4pack_scales is not None
    assert 1 <= 8 * matrix.nbytes / (16 * 4096 * stored_bits) < (1.07 if has_int4pack_scales else 1.04)


def test_packing_a_few_rows_at_a_time_changes_nothing(monkeypatch):
    weights = [random_weight(name, 45, 301) for name in ("Q5_K", "Q8_0")]
    expected = [packing.pack(weight, DEVICE, A100).arrays for weight in weights]
    monkeypatch.setattr(packing, "_CODES_AT_ONCE", 1)
    torch.testing.assert_close([packing.pack(weight, DEVICE, A100).arrays for weight in weights], expected)


def test_parts_are_stacked_only_where_they_are_alike():
    kernels, first = make_kernels(), shuffled(random_weight("AWQ", 16, 260), unused=10)
    parts = [
        *(random_weight("Q4_K", rows, 250) for rows in (16, 5, 8)),  # the second does not end at a whole eight
        (torch.randn(7, 250) / 16).bfloat16(),
        first,
        replace(random_weight("AWQ", 8, 260), column_inputs=first.column_inputs.clone()),
        shuffled(random_weight("AWQ", 8, 260), unused=10),
        shuffled(random_weight("int8", 8, 250)),
    ]
    bias, x = torch.randn(76).bfloat16(), activations(kernels, 3, 250)
    matrix = kernels.matrix(parts, bias)
    assert [part.out_features for part in matrix.parts] == [21, 8, 7, 24, 8, 8]
    assert_product(kernels.linear(x, matrix), x, parts, bias)
    assert_embeds(kernels, matrix, parts)


@pytest.mark.parametrize("heights", [(40,), (24, 16)])
def test_gates_and_adapters_inside_a_graph(heights):
    kernels = make_kernels(dtype=torch.float16)
    parts = [shuffled(random_weight(name, rows, 1024)) for name, rows in zip(("AWQ", "int8"), heights, strict=False)]
    matrix, lora_a, lora_b = kernels.matrix(parts, gate="silu"), torch.randn(16, 1024) / 32, torch.randn(40, 16) / 4
    lora, x = kernels.new_lora(matrix, 16, 1), activations(kernels, 2, 1024)
    kernels.load_lora(lora, 0, lora_a, lora_b)
    batch = make_batch([([0], 0, 2)], device=DEVICE)._replace(adapter_slots=torch.tensor([0, NO_ADAPTER]).to(DEVICE))
    replay = kernels.graph(lambda: kernels.lora_linear(x, matrix, lora, batch))
    inputs, values = x.normal_().cpu().float(), widen(parts, torch.float32)
    gate, up = torch.stack([(values + lora_b @ lora_a) @ inputs[0], values @ inputs[1]]).chunk(2, dim=1)
    torch.testing.assert_close(replay().cpu().float(), gate * gate.sigmoid() * up, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    "name", [name if name in ("W4A16", "FP8 by block") else pytest.param(name, marks=needs_gpu) for name in FORMATS]
)
def test_deterministic_rows_have_the_same_bits_alone_and_batched(name):
    kernels, columns = make_kernels(deterministic=True), 4096 if ON_A_GPU else 256
    matrix, x = kernels.matrix(random_weight(name, 48, columns)), activations(kernels, 300, columns)
    together = kernels.linear(x, matrix)
    for rows in (slice(299, 300), slice(60, 77)):
        assert torch.equal(kernels.linear(x[rows], matrix), together[rows])


@pytest.mark.parametrize("name", [None, "AWQ"])
def test_every_deterministic_method_is_right_with_a_gate_and_a_bias(name):
    kernels, columns = make_kernels(dtype=torch.float16, deterministic=True), 1032 if name else 136
    weight = random_weight(name, 80, columns) if name else (torch.randn(80, columns) / 12).half()
    matrix, x = kernels.matrix(weight, torch.randn(80).half()), activations(kernels, 19, columns)
    candidates = kernels.products.candidates(matrix.weight).values()
    distinct = {(method.name, method.tile): method for some in candidates for method in some}.values()
    assert {method.splits for method in distinct} == {2 if name else 1}
    assert len({method.name for method in distinct}) == 2
    for method in distinct:
        sums = method.multiply(x, matrix.weight, matrix.bias, None)
        assert_product(sums, x, weight, matrix.bias.cpu())
        gate, up = sums.float().chunk(2, dim=1)
        gated = method.multiply(x, matrix.weight, matrix.bias, "silu")
        torch.testing.assert_close(gated.float(), gate * gate.sigmoid() * up, atol=1e-3, rtol=2e-3)


class OneUnitOff(TritonKernels):
    """In the last bit, as another order of sums would be."""

    def launch(self, kernel, grid, out, *arguments, **constants):
        super().launch(kernel, grid, out, *arguments, **constants)
        if constants.get("BLOCK_ROWS") == 32:
            out.view(torch.int16).view(-1)[-1] ^= 1


def test_a_tile_that_gives_other_bits_is_replaced(caplog, monkeypatch):
    monkeypatch.setattr(products, "_PLAIN_ROWS", (16, 32))
    monkeypatch.setattr(methods, "_MANY_ROWS", 40)
    kernels = make_kernels(checks=True, kind=OneUnitOff, deterministic=True)
    weight = (torch.randint(-2, 3, (16, 8)) / 2).to(DEVICE, torch.bfloat16)  # whose sums hardly round
    chosen = kernels.chooser.for_plain(weight, None, None)
    assert [chosen[rows].tile.outputs for rows in (16, 32)] == [16, 64]
    assert "16-bit weights, the general kernel gives wrong results" in caplog.text


def test_experts_are_checked_in_every_tile_and_fall_back_alone(caplog):
    expert = Expert([random_weight("MXFP4", 16, 32)] * 2, random_weight("FP8 by block", 32, 16))
    for kind, graphable in [(TritonKernels, True), (WrongForTables, False)]:
        operations = (kernels := make_kernels(kind=kind)).operations(ExpertOperations)
        kernels.chooser.checks, kernels.chooser.matrix = True, lambda *_: None
        operations.pack([expert] * 2, 2, ExpertActivation())
        assert operations.graphable == graphable
        assert ("the experts' kernel gives wrong results" in caplog.text) != graphable


def in_fp8(x, size):
    """Rounded by torch, with a scale for each `size` columns."""
    groups = x.cpu().float().split(size, dim=1)
    factors = (torch.tensor(448.0) / group.abs().amax(1, keepdim=True).clamp(min=1e-20) for group in groups)
    pairs = zip(groups, factors, strict=True)
    return torch.cat([(group * factor).to(torch.float8_e4m3fn).float() / factor for group, factor in pairs], dim=1)


@pytest.fixture
def few_rows(monkeypatch):
    """For the interpreter, each way takes over at fewer rows."""
    if not ON_A_GPU:
        monkeypatch.setattr(products, "_MEMORY_BOUND_ROWS", 8)
        monkeypatch.setattr(products, "_FUSED_ROWS", (8, 12))
        monkeypatch.setattr(methods, "_MANY_ROWS", 13)


@pytest.fixture
def block_scaled_mm(monkeypatch):
    """torch has it for cards alone. This one asks for the same strides."""

    def scaled_mm(a, b, a_scales, b_scales, out_dtype):
        if a_scales.shape[1] == 1:
            return by_rows(a, b, a_scales, b_scales, out_dtype=out_dtype)
        by_rows(*(tensor.to("meta") for tensor in (a, b, a_scales, b_scales)), out_dtype=out_dtype)
        assert (a_scales.stride(), b_scales.stride(), len(a) % 4) == ((1, len(a)), (b.shape[1], 1), 0)
        a, b = a.float() * a_scales.repeat_interleave(128, 1), b.float() * b_scales.repeat_interleave(128, 0)
        return (a @ b).to(out_dtype)

    if not ON_A_GPU:
        by_rows = torch._scaled_mm
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)


@needs_fp8
@pytest.mark.parametrize("outputs", [48, 135])
@pytest.mark.parametrize(("name", "size"), [("FP8 by row", 300), ("FP8 by block", 128)])
def test_fp8_arithmetic_rounds_each_row_by_itself(name, size, outputs, block_scaled_mm, few_rows):
    kernels, weight, bias = make_kernels(), random_weight(name, outputs, 300), torch.randn(outputs).bfloat16()
    rows = 131 if ON_A_GPU or (size, outputs) == (128, 135) else 19
    matrix, x = kernels.matrix(weight, bias), activations(kernels, rows, 300)
    x[1], x[2], x[3, 128:] = 0, 1e4 * x[2], 1e-5 * x[3, 128:]
    by_torch = outputs == 48 and (size == 300 or kernels.products.card.capability[0] == 9)
    assert matrix.methods[math.inf].name == ("torch's FP8 product" if by_torch else "the FP8 kernel")
    assert_product(kernels.linear(x, matrix), in_fp8(x, size), weight, bias)


def test_a_weight_only_checkpoint_gets_no_fp8_activations():
    kernels, weight = make_kernels(), random_weight("FP8 by row", 48, 256)

    def uses_fp8(weight):
        candidates = kernels.products.candidates(packing.pack(weight, DEVICE, (9, 0)))
        return any("FP8" in method.name for some in candidates.values() for method in some)

    assert uses_fp8(weight)
    assert not uses_fp8(replace(weight, weight_only=True))


@pytest.fixture
def int4pack(monkeypatch):
    """torch's layout for a CPU is another. This reads a card's, and leaves the arithmetic to torch's CPU kernel."""

    def product(x, words, group, scales):
        assert (x.dtype, words.dtype, words.shape[2:]) == (torch.bfloat16, torch.int32, (32, 4))
        assert all(tensor.is_contiguous() for tensor in (x, words, scales))
        row, column = torch.arange(8 * len(words))[:, None], torch.arange(x.shape[1])
        word = words[row // 8, column // 128, row % 8 * 4 + column % 8 // 2, column % 128 // 32]
        codes = word >> (column % 32 // 8 * 4 + column % 2 * 16) & 15
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales)

    if not ON_A_GPU:
        monkeypatch.setattr(torch, "_weight_int4pack_mm", product)


@pytest.mark.skipif(
    ON_A_GPU and not packing.has_warpgroups(torch.cuda.get_device_capability()), reason="needs a GPU of sm_90 or sm_100"
)
def test_torchs_int4_product_is_used_only_where_it_is_exact(int4pack):
    kernels, weight, bias = make_kernels(), random_weight("W4A16", 32, 384), torch.randn(32).bfloat16()
    matrix, x = kernels.matrix(weight, bias), activations(kernels, 3, 384)
    assert matrix.methods[4].name == "torch's int4 product"
    assert_product(kernels.linear(x, matrix), x, weight, bias)
    finer = replace(weight, scales=(Groups(weight.scales[0].values.half(), 128),))
    for other in (finer, replace(weight, zero_point=7), weight[:30], random_weight("W4A16", 32, 320)):
        assert 4 not in kernels.matrix(other).methods


def test_the_check_at_start_up_passes_what_is_right(int4pack, block_scaled_mm, few_rows, no_fallback):
    kernels = make_kernels(checks=True)
    for name in ("W4A16", "FP8 by block"):
        assert kernels.matrix(shuffled(random_weight(name, 16, 256)), torch.randn(16)).methods


def slightly_wrong(multiply):
    def changed(*arguments, **options):
        out = multiply(*arguments, **options)
        out[:, -1] *= 1.1
        return out

    return changed


def refuse(*arguments, **options):
    raise RuntimeError("not on this card")


@needs_fp8
@pytest.mark.parametrize(
    ("faulty", "words"), [(slightly_wrong(torch._scaled_mm), "gives wrong results"), (refuse, "not on this card")]
)
def test_a_faulty_fast_path_falls_back_alone(monkeypatch, caplog, few_rows, faulty, words):
    monkeypatch.setattr(torch, "_scaled_mm", faulty)
    kernels = make_kernels(checks=True)
    matrices = [kernels.matrix(random_weight("FP8 by row", 16, 128)) for _ in range(2)]
    assert {method.name for method in matrices[1].methods.values()} == {"the general kernel", "the FP8 kernel"}
    assert [(record.levelno, words in record.message) for record in caplog.records] == [(logging.WARNING, True)]


class WrongForTables(TritonKernels):
    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid, *arguments, **constants)
        if constants.get("LAYOUT") and constants["LAYOUT"].table:
            arguments[0].neg_()


def test_a_format_that_the_generic_kernel_gets_wrong_falls_back_alone(caplog, few_rows):
    kernels, parts = (
        make_kernels(checks=True, kind=WrongForTables),
        [random_weight(n, 8, 128) for n in ("MXFP4", "int8")],
    )
    matrix, x = kernels.matrix(parts), activations(kernels, 2, 128)
    assert [hasattr(part, "methods") for part in matrix.parts] == [False, True]
    assert "4-bit e2m1 weights, scaled by groups of 32, THE MUCH SLOWER REFERENCE KERNELS" in caplog.text
    assert_product(kernels.linear(x, matrix), x, parts)
    assert_embeds(kernels, matrix, parts)
    with pytest.raises(StartupError, match="drop --deterministic"):
        make_kernels(checks=True, kind=WrongForTables, deterministic=True).matrix(parts)


def test_a_lack_of_memory_is_not_taken_for_a_faulty_kernel(monkeypatch):
    def launch(*arguments, **constants):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TritonKernels, "launch", launch)
    with pytest.raises(torch.OutOfMemoryError):
        make_kernels(checks=True).matrix(random_weight("int8", 8, 128))
