"""The AMX kernels on a model of the tile instructions, and on the real ones too if this processor has them."""

import logging
import math
import re
from contextlib import closing
from functools import partial

import pytest
import torch
from llvmlite import binding, ir

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kernels.cpu.amx import bfloat16, instructions, integer, probe
from tercet_worker.kernels.cpu.amx.backend import AmxKernels, AmxMatrix
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.cpu.machine_code import Processor, host
from tercet_worker.kernels.cpu.quantized import packing, routines
from tercet_worker.kernels.cpu.simd.intrinsics import call
from tercet_worker.kernels.operations.experts import Routing
from tercet_worker.loading import backends, fingerprints
from tests.support.batches import make_batch
from tests.support.models import engine_config, open_engine, run, save_tiny_llama, worst_error
from tests.worker.kernels import test_experts, test_operations
from tests.worker.kernels.cpu.formats import ALL_FORMATS, random_weight, shuffled
from tests.worker.kernels.cpu.tile_model import TileModel

HAS_AMX = instructions.why_unavailable() is None
SAPPHIRE_RAPIDS = Processor("x86_64-unknown-linux-gnu", "sapphirerapids", "+avx512bw,+avx512vnni")
PARTS = {name: packing.describe(random_weight(name, 1, 384)) for name in ALL_FORMATS}
SUITED = [name for name, part in PARTS.items() if part and integer.suits(host(), part.layout)]


@pytest.fixture
def model(monkeypatch):
    tiles = TileModel(monkeypatch)
    yield tiles
    assert tiles.faults == []


@pytest.fixture(params=["model", "hardware"] if HAS_AMX else ["model"])
def tiles(request, monkeypatch):
    """The integer tiles are taken to be the faster, and are checked on one panel only."""
    monkeypatch.setattr(AmxKernels, "_is_faster", lambda *_: True)
    monkeypatch.setattr("tercet_worker.kernels.cpu.amx.backend._TRIAL_OUTPUTS", 16)
    if request.param == "model":
        request.getfixturevalue("model")


@pytest.fixture
def kernels(tiles):
    with closing(AmxKernels(torch.bfloat16, threads=2, for_bfloat16=True)) as made:
        yield made


@pytest.fixture(scope="module")
def vectors():
    with closing(CpuKernels(torch.bfloat16, threads=1)) as made:
        yield made


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_llama(folder, torch.bfloat16, tie_word_embeddings=True, attention_bias=True)


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


# Every back end's tests of linear layers, with their bounds.
test_linear = test_operations.test_linear
test_gated_linear = test_operations.test_gated_linear
test_linear_with_an_activation = test_operations.test_linear_with_an_activation


@pytest.mark.parametrize("gate", [None, "silu"])
def test_adapters_add_to_bfloat16_tiles(kernels, vectors, gate):
    weight, x, adapter = torch.randn(150, 37) / 6, torch.randn(33, 37), (torch.randn(16, 37) / 6, torch.randn(150, 16))
    batch = make_batch([([0, 1, 2], 0, 33)])._replace(adapter_slots=torch.arange(33) % 2 - 1)

    def adapted(kernels):
        matrix = kernels.matrix(weight, torch.linspace(-1, 1, 150), gate)
        kernels.load_lora(lora := kernels.new_lora(matrix, 16, 1), 0, *adapter)
        out = kernels.lora_linear(x, matrix, lora, batch)
        assert torch.equal(out[::2], kernels.linear(x, matrix)[::2])
        return out

    torch.testing.assert_close(adapted(kernels), adapted(vectors), rtol=1e-4, atol=1e-4)


def test_a_table_is_stored_once_and_gives_its_rows(kernels):
    weight, embeds = torch.randn(71, 75).bfloat16(), torch.randn(2, 75)
    batch = make_batch([(list(range(5)), 0, 73)], token_ids=[-1, -2, *range(71)])._replace(embeds=embeds)
    assert isinstance(table := kernels.matrix(weight), AmxMatrix)
    assert torch.equal(kernels.embed(table, batch), torch.cat([embeds, weight.float()]))
    assert kernels.matrix(torch.ones(64, 128)).nbytes == 2 * 64 * 128


def test_a_bfloat16_row_has_the_same_bits_among_any_others(kernels):
    matrix, x = kernels.matrix(torch.randn(40, 70)), torch.randn(300, 70)
    together = kernels.linear(x, matrix)
    for rows in (*range(1, 19), 24, 25, 32, 33):
        assert torch.equal(kernels.linear(x[rows : 2 * rows], matrix), together[rows : 2 * rows]), rows
    recorded = kernels.capture(lambda batch: kernels.linear(kernels.input_embeds(batch, 70), matrix), 40)
    for rows in (40, 1, 17):
        batch = make_batch([([0, 1, 2], 0, rows)])._replace(embeds=x[-rows:].clone())
        assert torch.equal(recorded(batch), together[-rows:])


def test_extreme_activations_stay_in_their_row(kernels, vectors):
    weight, x = torch.randn(40, 70), torch.randn(20, 70)
    matrix = kernels.matrix(weight)
    before = kernels.linear(x, matrix)
    x[0, 5], x[1, -1], x[3], x[4], x[5], x[6] = math.nan, -math.inf, 0, 1e-44, x[5] * 1e30, x[6] * 1e-25
    x.view(torch.int32)[2, 9] = -1  # a NaN that rounding could carry into zero
    out, expected = kernels.linear(x, matrix), vectors.linear(x, vectors.matrix(weight))
    assert not out[:3].isfinite().any()
    assert not out[3:5].any()
    assert ((out - expected).abs().amax(1) < 2e-5 * expected.abs().amax(1))[5:7].all()
    assert torch.equal(out[7:], before[7:])


@pytest.mark.parametrize("name", SUITED)
def test_integer_tiles_give_the_very_bits_of_the_vector_kernels(kernels, vectors, name):
    weight, bias, x = shuffled(random_weight(name, 70, 384), unused=5), torch.randn(70), torch.randn(100, 379)
    weight.codes[0], x[0], x[1, 7] = (1 << weight.bits) - 1, -1, math.nan
    matrix, expected = kernels.matrix(weight, bias), vectors.linear(x, vectors.matrix(weight, bias))
    assert matrix.panels.multiply_band
    for rows in (9, 17, 100):
        torch.testing.assert_close(kernels.linear(x[:rows], matrix), expected[:rows], rtol=0, atol=0, equal_nan=True)


def test_experts_have_the_very_bits_of_the_vector_kernels(kernels, vectors):
    """Quantized ones go to the tiles, and bfloat16 ones never do."""
    experts = [
        test_experts.random_expert(128, 64, gate=partial(random_weight, "Q4_0")),
        test_experts.random_expert(128, 64),
    ]
    router, x = test_experts.plain_weight(2, 128), torch.randn(41, 128)
    on_tiles, expected = (test_experts.Layer(one, experts, Routing(1), router=router) for one in (kernels, vectors))
    assert on_tiles.matrices.up.matrices[0].panels.multiply_band
    assert torch.equal(on_tiles(x), expected(x))


@pytest.mark.parametrize("name", ["bfloat16", "Q6_K", "AWQ"])
def test_tiles_load_no_activations_from_beyond_their_buffer(model, monkeypatch, name):
    monkeypatch.setattr(AmxKernels, "_is_faster", lambda *_: True)
    with closing(AmxKernels(torch.bfloat16, threads=1, for_bfloat16=True)) as kernels:
        matrix = kernels.matrix(torch.randn(8, 129) if name == "bfloat16" else random_weight(name, 8, 129))
        buffers, ends, output, load_tile = [], [], kernels.output, model.tileloadd64

        def note_load(number, address, stride):
            ends.extend([address + 15 * stride + model._tile(number).shape[1]] * (number in (4, 5)))
            load_tile(number, address, stride)

        monkeypatch.setattr(kernels, "output", lambda *shape: buffers.append(output(*shape)) or buffers[-1])
        monkeypatch.setattr(model, "tileloadd64", note_load)
        for rows in (9, 17):
            ends.clear()
            kernels.linear(torch.randn(rows, 129), matrix)
            assert 0 < max(ends) - buffers[-1].data.data_ptr() <= buffers[-1].data.nbytes


def answers(folder, **flags):
    """To three prompts at once, which must be the answers to each alone."""
    prompts = [list(range(length, 2 * length)) for length in (37, 3, 10)]
    sampling = SamplingParams(4, temperature=1.0, logprobs=3, prompt_logprobs=3)
    requests = [Request(number, prompt, sampling, seed=7) for number, prompt in enumerate(prompts)]
    with open_engine(folder, enable_prefix_caching=False, **flags) as engine:
        together = run(engine, *requests)
        assert [run(engine, request)[0] for request in requests] == together
    return prompts, together


def test_a_whole_model_on_bfloat16_tiles_is_right_alone_and_batched(tiles, llama):
    folder, reference = llama
    prompts, on_tiles = answers(folder, amx="bfloat16")
    assert max(map(partial(worst_error, reference), prompts, on_tiles)) < 5e-3
    assert on_tiles != answers(folder, amx="off")[1]


def test_a_whole_model_keeps_its_bits_on_integer_tiles(tiles, llama, caplog):
    caplog.set_level(logging.INFO)
    assert answers(llama[0], quantization="int4") == answers(llama[0], quantization="int4", amx="off")
    assert "AMX tiles are faster from 9 rows on for 4-bit weights" in caplog.text


def numerics(folder, group=SINGLE_RANK, **flags):
    config = engine_config(folder, kernels="cpu", num_threads=torch.get_num_threads(), **flags)
    with closing(kernels := backends.choose(config, torch.bfloat16, group)):
        torch.set_num_threads(config.num_threads)
        return fingerprints.of_numerics(kernels, kernels.dtype, group.size, native=True)


def test_only_bfloat16_tiles_change_the_fingerprint(tiles, llama, caplog):
    assert numerics(llama[0], amx="off") == numerics(llama[0]) != numerics(llama[0], amx="bfloat16")
    assert warnings_in(caplog) == []


def test_bfloat16_tiles_are_refused_for_other_weights(llama):
    with pytest.raises(StartupError, match="add --dtype bfloat16"):
        numerics(llama[0], amx="bfloat16", dtype="float16")


@pytest.fixture(params=["do not compile", "crash", "do nothing", "lose a row"])
def fault(request, monkeypatch):
    """Breaks the tiles, and gives what the warning should say."""

    def refuse(*_):
        raise RuntimeError("no such instruction")

    if request.param == "lose a row":  # for bfloat16, that is no more than one row's second half
        store = (model := request.getfixturevalue("model")).tilestored64
        monkeypatch.setattr(model, "tilestored64", lambda n, *place: model._tile(n)[1].fill(0) or store(n, *place))
        return "give wrong results"
    emit, message = {
        "do not compile": (refuse, r"do not run here \(RuntimeError: no such instruction"),
        "crash": (lambda builder, *_: call(builder, "abort", ir.VoidType()), r"do not run here \(.*Abort"),
        "do nothing": (lambda *_: None, "give wrong results"),
    }[request.param]
    monkeypatch.setattr(instructions, "why_unavailable", lambda: None)
    monkeypatch.setattr(instructions, "emit_instruction", emit)
    return message


def test_faulty_bfloat16_tiles_cost_one_warning(fault, llama, caplog):
    assert numerics(llama[0], amx="bfloat16") == numerics(llama[0], amx="off")
    [warning] = warnings_in(caplog)
    assert re.search(f"without AMX tiles: they {fault}", warning)


def test_faulty_integer_tiles_cost_one_warning(fault, vectors, caplog):
    parts, x = [random_weight(name, 8, 256) for name in ("Q4_0", "Q6_K", "Q4_0")], torch.randn(20, 256)
    with closing(AmxKernels(torch.bfloat16, threads=1)) as kernels:
        assert torch.equal(kernels.linear(x, kernels.matrix(parts)), vectors.linear(x, vectors.matrix(parts)))
    [warning] = warnings_in(caplog)
    assert re.search(f"without AMX tiles: they {fault}", warning)


@pytest.mark.parametrize(("least", "used"), [(30, [37, 96]), (1000, [])])
def test_integer_tiles_take_only_the_row_counts_where_they_are_faster(model, monkeypatch, least, used):
    monkeypatch.setattr(AmxKernels, "_is_faster", lambda self, x, *_: len(x) >= least)
    with closing(AmxKernels(torch.bfloat16, threads=1)) as kernels:
        matrix = kernels.matrix(random_weight("Q4_0", 8, 32))
        for rows in (1, 9, 36, 37, 96):
            model.used.clear()
            kernels.linear(torch.randn(rows, 32), matrix)
            assert ("tdpbsud" in model.used) == (rows in used)


def test_tiles_that_are_slower_are_left_unused(model):
    """The model takes hundreds of times as long as the vector kernels."""
    with closing(AmxKernels(torch.bfloat16, threads=1)) as kernels:
        assert not kernels.matrix(random_weight("Q4_0", 8, 256)).panels.multiply_band


def test_a_fault_on_another_rank_stops_bfloat16_tiles_on_this_one(model, llama, monkeypatch, caplog):
    monkeypatch.setattr(ParallelGroup, "all_reduce_min", lambda *_: 0)
    assert numerics(llama[0], ParallelGroup(0, 2), amx="bfloat16") == numerics(llama[0], ParallelGroup(0, 2), amx="off")
    assert warnings_in(caplog) == ["Serving without AMX tiles: they failed on another rank."]


def test_without_permission_the_vector_kernels_serve(llama, monkeypatch, caplog):
    """Linux refuses the request for a feature that it does not know."""
    monkeypatch.setattr(instructions, "_FEATURES", ())
    monkeypatch.setattr(probe, "_TILE_DATA", 99)
    assert numerics(llama[0], amx="bfloat16") == numerics(llama[0])
    [warning] = warnings_in(caplog)
    assert "Linux refuses them" in warning


def assembly_blocks(monkeypatch, emit, arguments):
    """Each label's instructions."""
    monkeypatch.setattr(binding.TargetMachine, "emit_object", lambda self, module: self.emit_assembly(module).encode())
    text = routines.compile_functions(SAPPHIRE_RAPIDS, {"multiply": (emit, arguments)}).decode()
    return [re.findall(r"^\t([a-z].*)", block, re.MULTILINE) for block in re.split(r"^\S+:", text, flags=re.MULTILINE)]


@pytest.mark.parametrize("name", ["bfloat16", "Q4_0", "Q4_K", "Q6_K", "AWQ"])
def test_the_real_instructions_compile_into_tight_loops(monkeypatch, name):
    if name == "bfloat16":
        blocks, product = assembly_blocks(monkeypatch, bfloat16.emit_multiply, 5), "tdpbf16ps"
    else:
        emit = partial(integer.emit_multiply, SAPPHIRE_RAPIDS, PARTS[name].layout)
        blocks, product = assembly_blocks(monkeypatch, emit, 9), "tdpbsud"
    lines = [line for block in blocks for line in block]
    tile_lines = [line.split()[0] for line in lines if re.match("ldtile|tile|tdp", line)]
    assert (tile_lines[0], tile_lines.count("ldtilecfg"), tile_lines.count("tilerelease")) == ("ldtilecfg", 1, 1)
    assert not [line for line in lines if re.search(r"%[yz]mm.*, -?\d*\(%r[sb]p\)$|^call", line)]
    products = [block for block in blocks if any(line.startswith(product) for line in block)]
    assert len(products) >= 2
    for block in products:  # each product follows the loads of its factors
        loaded = set()
        for line in block:
            registers = re.findall(r"%tmm\d", line)
            if line.startswith("tileloadd"):
                loaded.update(registers)
            elif line.startswith(product):
                assert set(registers[:2]) <= loaded
