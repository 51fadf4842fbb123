"""Checkpoints that their makers' libraries wrote, held to those libraries' own decoding."""

import json
import logging
import math
import re
import shutil

import pytest
import torch

from tercet.model import checkpoint
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.quantized_weight import QuantizedWeight
from tercet_worker.layers.linear import ParallelLinear
from tercet_worker.loading.loader import load
from tercet_worker.loading.weights import SafetensorsWeights
from tests.support import fp8_cache
from tests.support.models import build_model, engine_config
from tests.support.quantized import FORMATS, Checkpoints, checks
from tests.support.quantized.experts import mlps_as_experts
from tests.support.quantized.files import editing, read_tensors

# Of any logprob. The cpu back end rounds activations to 8 bits, and compressed-tensors decodes FP4 to bfloat16.
BOUNDS = {"reference": 0.02, "cpu": 0.1}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("formats"))


@pytest.fixture
def copy(made, tmp_path):
    return lambda name: shutil.copytree(made.folder(name), tmp_path / name)


def open_weights(folder):
    return SafetensorsWeights(folder, checkpoint.read_config(folder, {}))


def start(folder, **options):
    return load(engine_config(folder, kernels="reference", num_gpu_blocks_override=16, **options))


def layer_bytes(model):
    return sum(module.matrix.nbytes for module in model.modules() if isinstance(module, ParallelLinear))


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_those_that_the_maker_decodes(made, name):
    weights, tolerance, num_quantized = open_weights(made.folder(name)), 2**-7 if name == "ct-nvfp4" else 1e-6, 0
    for key, expected in made.decoded(name).items():
        if expected.dim() == 2 and isinstance(weight := weights.take_weight(key, *expected.shape), QuantizedWeight):
            torch.testing.assert_close(weight.dequantize(), expected, rtol=tolerance, atol=0)
            num_quantized += expected.numel()
    assert num_quantized == weights.num_quantized > 0.7 * weights.num_values


def test_fp8_is_weight_only_where_the_checkpoint_leaves_activations_alone(made, copy):
    def weight_only(folder, name):
        shape = made.decoded(name)[f"{DOWN}.weight"].shape
        return open_weights(folder).take_weight(f"{DOWN}.weight", *shape).weight_only

    for name in ("ct-fp8-channel", "fp8-block", "modelopt-fp8", "modelopt-fp8-block"):
        assert weight_only(made.folder(name), name) == (name == "modelopt-fp8-block")
    config = checkpoint.read_json(path := copy("ct-fp8-channel") / "config.json")
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None
    path.write_text(json.dumps(config))
    assert weight_only(path.parent, "ct-fp8-channel")


@pytest.mark.parametrize("name", FORMATS)
def test_logprobs_are_the_makers_with_an_adapter_or_none(made, name):
    assert max(checks.adapter_errors(made.folder(name), made.reference(name))) < BOUNDS["cpu"]


@pytest.mark.parametrize("name", FORMATS)
def test_answers_have_the_same_bits_whatever_surrounds_them(made, name):
    checks.assert_same_bits(made.folder(name))


@pytest.mark.parametrize(
    ("name", "saved", "count"),
    [("ct-fp8-tensor", "{}_scale", 1), ("ct-fp8-channel", "{}_scale", 2), ("modelopt-fp8", "{0}_proj.{0}_scale", 1)],
)
def test_an_fp8_cache_has_the_makers_scales_on_two_ranks(made, name, saved, count):
    tensors, reference = read_tensors(made.folder(name)), made.reference(name)
    scales = {n: [tensors[f"model.layers.{n}.self_attn.{saved.format(part)}"] for part in "kv"] for n in range(2)}
    assert all(one.numel() == count and (one != 1).all() for pair in scales.values() for one in pair)
    with fp8_cache.rounding(scales):
        error, _ = checks.rank_errors(made.folder(name), reference, make_kernels=fp8_cache.reference_kernels)
    with fp8_cache.rounding({}):
        unscaled, _ = checks.rank_errors(made.folder(name), reference, make_kernels=fp8_cache.reference_kernels)
    assert error < BOUNDS["reference"] < unscaled / 2


@pytest.mark.parametrize("name", FORMATS)
def test_two_ranks_give_the_makers_logits(made, name):
    assert checks.rank_errors(made.folder(name), made.reference(name))[0] < BOUNDS["reference"]


@pytest.mark.parametrize(
    "name", ["w4a16-asymmetric", "w8a8", "ct-mxfp4", "fp8-block", "modelopt-nvfp4", "awq", "gptq-act-order"]
)
def test_experts_in_a_makers_format(made, tmp_path, name):
    folder, reference = mlps_as_experts(made, name, tmp_path)
    assert checks.logprob_error(folder, reference) < BOUNDS["cpu"]
    for size, whole in ((2, False), (4, False), (2, True)):  # there are three groups of 128 to split
        error, models = checks.rank_errors(folder, reference, size, enable_expert_parallel=whole)
        assert error < BOUNDS["reference"]
        assert sum(model.layers[0].feed_forward.experts.nbytes for model in models) < 2 * (2 * 3 * 256 * 384)


@pytest.mark.parametrize(
    ("name", "most"), [("awq", 0.65), ("ct-fp8-block", 0.65), ("ct-nvfp4", 0.55), ("gptq-act-order", 0.65)]
)
def test_a_rank_on_the_cpu_holds_about_its_share_of_the_file(made, name, most):
    def make_kernels():
        return CpuKernels(torch.bfloat16, 1)

    error, models = checks.rank_errors(made.folder(name), made.reference(name), make_kernels=make_kernels)
    assert error < BOUNDS["cpu"]
    assert max(map(layer_bytes, models)) < most * open_weights(made.folder(name)).quantized_bytes


@pytest.mark.parametrize(
    ("name", "part", "change"),
    [
        ("w4a16", "weight_scale", lambda scales: scales * 1.2),
        ("w4a16-asymmetric", "weight_zero_point", lambda zeros: zeros.roll(1, 0)),
        ("w4a16-act-order", "weight_g_idx", lambda index: index.sort().values),
        ("ct-nvfp4", "weight_global_scale", lambda scale: scale * 1.2),
        ("modelopt-nvfp4", "weight_scale_2", lambda scale: scale * 1.2),
        ("fp8-block", "weight_scale_inv", lambda scales: scales * 1.2),
        ("awq", "qzeros", lambda zeros: zeros + 0x11111111),
        ("gptq-3", "scales", lambda scales: scales.roll(1, 0)),
    ],
)
def test_one_wrong_tensor_of_scales_or_zero_points_breaks_the_bounds(made, copy, name, part, change):
    folder, reference = copy(name), made.reference(name)
    assert checks.logprob_error(folder, reference, kernels="reference") < BOUNDS["reference"]
    with editing(folder) as (tensors, _):
        tensors[f"{DOWN}.{part}"] = change(tensors[f"{DOWN}.{part}"])
    assert checks.logprob_error(folder, reference, kernels="reference") > BOUNDS["cpu"]
    assert start(folder).weights_fingerprint != start(made.folder(name)).weights_fingerprint


def change(part, new):
    def apply(tensors, _):
        name = f"{DOWN}.{part}"
        if new is None:
            del tensors[name]
        else:
            tensors[name] = new(tensors.get(name))

    return apply


def with_first(value):
    def apply(tensor):
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[0] = value
        return tensor

    return apply


def relabel(**settings):
    def apply(_, config):
        groups = config.get("config_groups") if config["quant_method"] == "compressed-tensors" else None
        for target in [group["weights"] for group in groups.values()] if groups else [config]:
            target.update(settings)

    return apply


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("w4a16", relabel(num_bits=8), "weight_packed is [256, 48], but 8 bits for a weight of [256, 384]"),
        ("w4a16", relabel(group_size=64), "weight_scale is [256, 3], but groups of 64"),
        ("w4a16", relabel(symmetric=False), "weight_zero_point; check"),
        ("w4a16", relabel(actorder="group"), "weight_g_idx; check"),
        ("w4a16", change("weight_scale", None), "weight_scale; check"),
        ("w4a16", change("weight_scale", with_first(math.nan)), "weight_packed has scales that are NaN"),
        ("w4a16", change("weight_packed", lambda codes: codes[:-1]), "weight_packed is [255, 48]"),
        ("w4a16", change("weight_packed", lambda codes: codes.long()), "weight_packed is I64, but its format has I32"),
        ("w4a16-asymmetric", relabel(symmetric=True), "weight_zero_point is not zero, but its scheme is symmetric"),
        ("w4a16-act-order", change("weight_g_idx", with_first(-1)), "weight_g_idx names group -1, but there are 3"),
        ("w8a8", relabel(num_bits=4), "weight has values that 4 bits cannot hold"),
        ("w8a8", relabel(type="float"), "weight is I8, but its format has F8_E4M3"),
        ("w8a8", change("weight", lambda codes: codes.bfloat16()), "weight is BF16, but its format has I8"),
        ("ct-fp8-block", relabel(block_structure=[64, 64]), "weight_scale is [2, 3], but blocks of 64 by 64"),
        ("ct-fp8-channel", change("weight", with_first(0xFF)), "weight has FP8 values that are NaN"),
        ("ct-fp8-channel", change("weight", with_first(0x7F)), "weight has FP8 values that are NaN"),
        ("ct-mxfp4", change("weight_scale", with_first(0xFF)), "weight_packed has scales that are NaN"),
        ("ct-nvfp4", change("weight_global_scale", with_first(0)), "weight_packed has scales that are NaN or inf"),
        ("ct-nvfp4", change("weight_global_scale", with_first(math.inf)), "weight_global_scale is NaN or infinite"),
        ("ct-nvfp4", relabel(strategy="group", group_size=32), "weight_scale is F8_E4M3, but its format has U8"),
        ("fp8-block", relabel(weight_block_size=None), "weight_scale_inv is [2, 3], but blocks of 256 by 384"),
        ("fp8-block", change("weight_scale_inv", None), "weight_scale; check"),
        ("fp8-block", change("weight", lambda codes: codes.bfloat16()), "weight is BF16, but its format has F8_E4M3"),
        ("modelopt-fp8", relabel(quant_algo="NVFP4"), "weight is F8_E4M3, but its format has U8"),
        ("modelopt-nvfp4", relabel(quant_algo="FP8"), "weight is U8, but its format has F8_E4M3"),
        ("modelopt-nvfp4", change("pre_quant_scale", lambda _: torch.ones(384)), "pre_quant_scale) are not supported"),
        ("awq", relabel(group_size=32), "qzeros is [3, 32], but 4 bits in groups of 32 make it [12, 32]"),
        ("awq", relabel(quant_method="gptq"), "qzeros is [3, 32], but 4 bits in groups of 128 make it [24, 4]"),
        ("awq", relabel(quant_method="fp8"), "qweight is I32, which is no weight in the fp8 format"),
        ("awq", change("g_idx", lambda _: torch.zeros(384).int()), "g_idx) are not supported"),
        ("awq", change("weight", lambda _: torch.zeros(256, 384)), "weight and model"),
        ("gptq", relabel(bits=8), "qzeros is [3, 32], but 8 bits in groups of 128 make it [2, 64]"),
        ("gptq", relabel(checkpoint_format="gptq_v2"), "qzeros gives symmetric weights of 4 bits a zero point of 7"),
        ("gptq", change("scales", with_first(math.inf)), "qweight has scales that are NaN or infinite"),
        ("gptq", change("bias", lambda _: torch.ones(256)), "bias; check"),
        ("gptq-act-order", change("g_idx", with_first(3)), "g_idx names group 3, but there are 3"),
        ("gptq-act-order", change("g_idx", lambda index: index[1:]), "g_idx is [383]"),
        ("gptq-act-order", change("g_idx", None), "g_idx; check"),
    ],
)
def test_a_mislabelled_or_damaged_tensor_is_named_with_the_cause(copy, name, damage, message):
    with editing(folder := copy(name)) as (tensors, config):
        damage(tensors, config)
    with pytest.raises(StartupError, match=re.escape(f"{DOWN}.{message}")):
        read_in_full(folder)


def read_in_full(folder):
    (weights := open_weights(folder)).read(f"{DOWN}.weight")
    weights.discard(*(name for name in weights.names if not name.startswith(DOWN)))
    weights.finish()


def test_a_cut_off_file_names_the_first_tensor_that_it_lacks(copy):
    path = copy("awq") / "model.safetensors"
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[: start + json.loads(content[8:start])[f"{DOWN}.qweight"]["data_offsets"][1] - 1])
    with pytest.raises(StartupError, match=f"model.safetensors is cut off within {DOWN}.qweight"):
        open_weights(path.parent)


def test_gptqs_blank_biases_and_zero_points_of_zero(made, copy):
    """AutoGPTQ saves a bias for every module, and GPTQModel makes version 1 by subtracting from whole words."""
    with editing(folder := copy("gptq-v2")) as (tensors, _):
        tensors[f"{DOWN}.qzeros"] &= ~0x0F0F00F0
    expected = start(folder).weights_fingerprint
    with editing(folder) as (tensors, config):
        config["checkpoint_format"] = "gptq"
        tensors |= {name: zeros - 0x11111111 for name, zeros in tensors.items() if name.endswith("qzeros")}
        tensors[f"{DOWN}.bias"] = torch.zeros(256)
    assert start(folder).weights_fingerprint == expected


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("modelopt-nvfp4", "hf_quant_config.json", None),  # which ModelOpt has written
        ("gptq-3", "quantize_config.json", {"bits": 3, "group_size": 64, "desc_act": False, "sym": False}),
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(made, copy, name, file, settings):
    with editing(folder := copy(name)) as (_, config):
        config.clear()
    if settings:
        (folder / file).write_text(json.dumps(settings))
    assert start(folder).weights_fingerprint == start(made.folder(name)).weights_fingerprint


@pytest.mark.parametrize(
    ("name", "taken", "refused"),
    [
        ("awq", ["awq", "awq_marlin"], "gptq"),
        ("gptq", ["gptq", "gptq_marlin"], "awq_marlin"),
        ("w4a16", ["compressed-tensors"], "gptq"),
        ("fp8-block", ["fp8"], "mxfp4"),
        ("modelopt-fp8", ["modelopt"], "modelopt_fp4"),
        ("modelopt-nvfp4", ["modelopt", "modelopt_fp4"], "gguf"),
    ],
)
def test_the_flag_may_name_only_the_checkpoints_own_format(made, name, taken, refused):
    folder = made.folder(name)
    assert len({start(folder, quantization=flag)[1:3] for flag in (None, *taken)}) == 1
    with pytest.raises(StartupError, match=f"--quantization is {refused}, but the checkpoint is in"):
        start(folder, quantization=refused)
    with pytest.raises(StartupError, match=r"--quantization int4 rounds 16-bit weights, and these are quantized"):
        start(folder, quantization="int4")
    with pytest.raises(StartupError, match=f"--quantization is {refused}, but the checkpoint is not quantized"):
        start(made.source, quantization=refused)


def test_dtype_is_for_what_is_not_quantized(made):
    model = start(made.folder("awq"), dtype="bfloat16").engine.model
    assert model.embedding.weight.dtype == torch.bfloat16
    assert layer_bytes(model) < 0.6 * layer_bytes(start(made.source, dtype="bfloat16").engine.model)


def test_memory_is_counted_as_the_back_end_holds_it(made, monkeypatch, caplog):
    folder = made.folder("w4a16")
    file_bytes = (folder / "model.safetensors").stat().st_size
    model = build_model(folder, kernels=CpuKernels(torch.bfloat16, 1))
    model.kernels.close()
    assert layer_bytes(model) == pytest.approx(open_weights(folder).quantized_bytes, rel=0.05)
    monkeypatch.setattr("tercet.runtime.resources.memory_bytes", lambda: int(0.9 * file_bytes))
    with pytest.raises(StartupError, match="The weights need"):
        start(folder, dtype="bfloat16", gpu_memory_utilization=1)
    monkeypatch.undo()
    with caplog.at_level(logging.INFO):
        start(folder)
    assert "MB of compressed-tensors weights" in caplog.text
    assert "Widened" not in caplog.text
