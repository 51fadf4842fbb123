"""No tile or schedule changes a bit, and one that does is replaced. The interpreter stands in for an H100."""

import json

import pytest
import torch

from tercet.runtime.errors import StartupError
from tercet_worker.kernels import self_check
from tercet_worker.kernels.base import CacheShape
from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertOperations
from tercet_worker.kernels.triton import attention_tiles, tuned
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.kernels.triton.linear import methods, products, tiles
from tercet_worker.kernels.triton.linear.tiles import Tile
from tercet_worker.kernels.triton.operations import experts
from tests.support.models import DEVICE, needs_gpu
from tests.worker.gpu.test_triton_quantized import H100, ON_A_GPU, activations, assert_product, make_kernels
from tests.worker.gpu.test_triton_quantized import no_fallback as no_fallback
from tests.worker.gpu.test_triton_quantized import seeded as seeded

needs_hopper = pytest.mark.skipif(
    ON_A_GPU and torch.cuda.get_device_capability() != H100, reason="needs a GPU of sm_90"
)
LARGE = Tile(64, 32, 128, 4, 3, copy_engine=True)
SCHEDULES = [
    *(Tile(16, 32, 256, 4, 3, schedule=schedule) for schedule in ("parallel", "serial")),
    *(LARGE._replace(schedule=schedule) for schedule in ("parallel", "serial", "chained")),
]


@needs_hopper
@pytest.mark.parametrize("tile", SCHEDULES, ids=lambda tile: f"{tile.rows}-{tile.schedule}")
def test_every_schedule_sums_each_split_from_zero_and_adds_them_in_order(tile, monkeypatch):
    """Each split's sum is exact. The first is so large that adding to it rounds, and the bias then takes it away."""
    monkeypatch.setattr(products, "_SCRATCH_BYTES", 4 * 3 * 40 * 10)  # so that the rows come in parts
    x, weight = (torch.randint(-2, 3, (rows, 1400)).float() for rows in (33, 40))
    x[:, :512], x[:, 0], weight[:, 0], bias = 0, 2**13, 2**13, torch.full((40,), -(2.0**26))
    first, second, third = (ours @ theirs.T for ours, theirs in zip(x.split(512, 1), weight.split(512, 1), strict=True))
    expected = first + second + third + bias
    assert not torch.equal(expected, first + (second + third) + bias)
    method = make_kernels().products.fused(tile, 3)
    actual = method.multiply(*(part.to(DEVICE, torch.bfloat16) for part in (x, weight, bias)), None)
    assert torch.equal(actual.cpu().float(), expected)


@needs_hopper
@pytest.mark.parametrize("outputs", [80, 76], ids=["aligned", "unaligned"])
def test_a_persistent_program_takes_tile_after_tile(outputs):
    kernels = make_kernels(dtype=torch.float16)
    kernels.products.card = kernels.products.card._replace(num_sms=4)
    weight, bias = activations(kernels, outputs, 136) / 12, activations(kernels, 1, outputs)[0]
    x, method = activations(kernels, 70, 136), kernels.products.fused(LARGE._replace(persistent=True))
    assert_product(sums := method.multiply(x, weight, bias, None), x, weight.cpu(), bias.cpu())
    gate, up = sums.float().chunk(2, dim=1)
    gated = method.multiply(x, weight, bias, "silu").float()
    torch.testing.assert_close(gated, gate * gate.sigmoid() * up, atol=1e-3, rtol=2e-3)


def test_splits_depend_on_the_shape_alone_and_are_never_used_by_default():
    def splits(shape, **options):
        candidates = TritonKernels(DEVICE, torch.bfloat16, card=tiles.Card(H100, 132), **options).products.candidates
        return {method.splits for some in candidates(torch.empty(shape, device="meta")).values() for method in some}

    assert splits((4096, 14336), deterministic=True) == {2}
    assert splits((4096, 14336)) == splits((4096, 4096), deterministic=True) == {1}


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("height", "inputs", "gate"), [(6144, 4096, None), (28672, 4096, "silu"), (3584, 18944, None)])
def test_a_models_matrices_give_the_same_bits_for_any_number_of_rows(height, inputs, gate, dtype, no_fallback):
    kernels = make_kernels(dtype=dtype, checks=True, deterministic=True)
    weight, x = activations(kernels, height, inputs) / inputs**0.5, activations(kernels, 8200, inputs)
    together = kernels.linear(x, matrix := kernels.matrix(weight, gate=gate))
    for rows in (1, *products._PLAIN_ROWS):
        assert torch.equal(kernels.linear(x[-rows:], matrix), together[-rows:]), rows
    if not gate:
        assert_product(together[::400], x[::400], weight.cpu())


def off_where(**marks):
    """Kernels that are wrong in the last bit, as another order of sums would be, in launches with those constants."""

    class Off(TritonKernels):
        def launch(self, kernel, grid, out, *arguments, **constants):
            super().launch(kernel, grid, out, *arguments, **constants)
            if marks.items() <= constants.items() and out.itemsize == 2:
                out.view(torch.int16).bitwise_xor_(1)

    return Off


@pytest.mark.parametrize(("wrong_stages", "stages"), [(0, 2), (2, 6)], ids=["right", "wrong"])
def test_a_tuned_product_is_used_if_it_keeps_the_bits(wrong_stages, stages, caplog, monkeypatch):
    monkeypatch.setattr(products, "_PLAIN_ROWS", (16,))
    monkeypatch.setattr(methods, "_MANY_ROWS", 16)
    kernels = make_kernels(checks=True, kind=off_where(num_stages=wrong_stages), deterministic=True)
    kernels.tuned["16-bit weights, 16x16, up to 16 rows"] = {"stages": 2}
    weight = (torch.randint(-2, 3, (16, 16)) / 2).to(DEVICE, torch.bfloat16)  # whose sums hardly round
    assert kernels.chooser.for_plain(weight, None, None)[16].tile.stages == stages
    assert ("gives wrong results" in caplog.text) == bool(wrong_stages)


def test_experts_go_back_to_their_usual_tiles(caplog):
    kernels, weight = make_kernels(kind=off_where(num_stages=2), deterministic=True), torch.randint(-2, 3, (16, 16)) / 4
    kernels.tuned[experts.problem_name(weight, 16, None)] = {"stages": 2}
    operations, kernels.chooser.checks = kernels.operations(ExpertOperations), True
    operations.pack([Expert([weight] * 2, weight)], 1, ExpertActivation())
    assert operations.graphable
    assert [record.message for record in caplog.records] == [
        "For experts with 16-bit weights, a tuned tile gives wrong results, and is not used."
    ]


def test_decodes_take_the_tile_of_prefill_if_their_own_gives_other_bits(monkeypatch, caplog):
    kernels = make_kernels(checks=True, kind=off_where(BLOCK_QUERIES=16), deterministic=True)
    if not ON_A_GPU:  # there are still two segments, a split decode and a crowded one
        monkeypatch.setattr(self_check, "_LONG", 131)
        monkeypatch.setattr(self_check, "_CROWD", 4)
        kernels.num_sms = 3
    assert not self_check.attention_varies(kernels, 1, CacheShape(1, 1, 16, 32))
    [chosen] = kernels.chosen_tiles.values()
    assert chosen.decode == chosen.split_decode == chosen.prefill
    assert "For attention, the tile for decodes gives wrong results" in caplog.text


@pytest.mark.parametrize("deterministic", [False, True])
def test_attention_takes_the_first_tiles_that_keep_its_bits(deterministic, caplog):
    kernels, problem = (
        make_kernels(checks=True, deterministic=deterministic),
        attention_tiles.Problem(4, 128, False, deterministic),
    )
    found, usual = {problem.name("decode"): {"stages": 7}}, problem.usual_tiles(kernels.products.card)

    def choose(is_wrong):
        def sample(tiles):
            return [torch.zeros(2, 4, 1), torch.full((2, 4, 1), float(is_wrong(tiles))), torch.zeros(2, 3, 1)]

        return attention_tiles.choose(problem, kernels.products.card, found, kernels.chooser, sample)

    assert choose(lambda tiles: False) == usual._replace(decode=usual.decode._replace(stages=7))
    assert choose(lambda tiles: tiles.decode.stages == 7) == usual
    assert "a tuned tile gives wrong results" in caplog.text
    if deterministic:
        with pytest.raises(StartupError, match="attention, whose bits depend on the batch"):
            choose(lambda tiles: True)


@needs_gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("heads", "size"), [(8, 64), (8, 128), (14, 128), (4, 256)])
def test_attention_keeps_its_bits_in_its_fastest_tiles(heads, size, fp8, no_fallback):
    kernels = make_kernels(checks=True, deterministic=True).with_fp8_cache(fp8)
    assert not self_check.attention_varies(kernels, heads, CacheShape(1, 2, size, 32))


def test_tuned_tiles_are_stored_for_each_card_and_a_bad_file_is_passed_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    tile = LARGE._replace(schedule="chained")
    tuned.save(path := tuned.path_for("Some Card 80GB"), {"a problem": tile._asdict(), "a later one": {"lanes": 2}})
    assert path == tmp_path / "cache" / "tiles-Some-Card-80GB.json"
    found = tuned.load("Some Card 80GB")
    assert [tuned.tile_for(found, name, tiles.GENERAL) for name in ("a problem", "a later one", "another")] == [
        *(tile, tiles.GENERAL, tiles.GENERAL)
    ]
    assert (tuned.load("Another Card"), caplog.text) == ({}, "")
    stored = json.loads(path.read_text())
    for text in (path.read_text()[:-9], json.dumps(stored | {"version": 2}), json.dumps(stored | {"tiles": [1]}), "7"):
        path.write_text(text)
        assert tuned.load("Some Card 80GB") == {}
    assert caplog.text.count("are not used") == 4
