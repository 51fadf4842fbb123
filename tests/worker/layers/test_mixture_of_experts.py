"""Experts in every layout on disk, split among ranks in both ways, and with adapters. transformers is the reference."""

import re
import shutil
from functools import cache

import pytest
import torch
from safetensors import safe_open

from tercet.runtime.errors import StartupError
from tercet_worker.distributed.group import ParallelGroup
from tercet_worker.engine.messages import Request
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.layers.expert_weights import is_routed_expert
from tercet_worker.loading import weights
from tercet_worker.loading.model import load_model, open_checkpoint
from tercet_worker.lora.errors import BadAdapter
from tercet_worker.quantization.registry import ROUNDINGS
from tests.support.adapters import read, room_of, save_adapter
from tests.support.families_moe import FAMILIES
from tests.support.folders import edit_config, edit_weights
from tests.support.models import build_model, engine_config, open_engine, run, worst_error
from tests.support.quantized import checks
from tests.support.quantized.experts import with_weights, write_mxfp4
from tests.support.quantized.files import editing, read_tensors

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """As the family's publisher lays it out."""

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, FAMILIES[name](folder)

    return save


def error(folder, reference, size=1, **options):
    return checks.rank_errors(folder, reference, size, **options)[0]


def is_stack(name):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_names_that_transformers_has_in_memory(saved, tmp_path, name):
    published, reference = saved(name)
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert any(map(is_stack, read_tensors(tmp_path)))
    assert error(tmp_path, reference) < 1e-4
    routed = sum(part.numel() for key, part in reference.named_parameters() if ".experts." in key)
    for folder in (published, tmp_path):
        assert sum(part.numel() for key, part in read_tensors(folder).items() if is_routed_expert(key)) == routed


@pytest.mark.parametrize("inner", [48, 128, 256], ids=["", "square gate_up_proj", "square down_proj"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_may_have_its_inputs_first(tmp_path, inner, transposed):
    reference = FAMILIES["qwen3_moe"](tmp_path, moe_intermediate_size=inner, num_hidden_layers=1)
    with editing(tmp_path) as (tensors, _):
        tensors.clear()
        tensors |= {
            key: part.mT if transposed and is_stack(key) else part for key, part in reference.state_dict().items()
        }
    assert error(tmp_path, reference) < 1e-4


@pytest.mark.parametrize("fused", [False, True])
def test_interleaved_experts_may_be_modules_with_biases(saved, tmp_path, fused):
    source, reference = saved("gpt_oss")
    with editing(folder := shutil.copytree(source, tmp_path / "modules")) as (tensors, _):
        for name in list(filter(is_stack, tensors)):
            block, _, module = name.rpartition(".")
            apart = module == "gate_up_proj" and not fused
            rows = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)} if apart else {module: slice(None)}
            for part, stack in (("weight", tensors.pop(name).mT), ("bias", tensors.pop(f"{name}_bias"))):
                for n, one in enumerate(stack):
                    tensors |= {f"{block}.{n}.{new}.{part}": one[own].clone() for new, own in rows.items()}
    assert error(folder, reference, 2) < 1e-4


@pytest.mark.parametrize(
    ("name", "transposed", "block"),
    [
        ("qwen3_moe", False, (32, 32)),
        ("qwen3_moe", True, (32, 32)),
        ("qwen3_moe", True, (16, 64)),
        ("qwen3_moe", True, None),
        ("granitemoe", False, (1, 256)),
    ],
)
def test_stacks_in_fp8_are_not_widened(saved, tmp_path, caplog, name, transposed, block):
    source = tmp_path / "source"
    saved(name)[1].save_pretrained(source, save_original_format=name == "granitemoe")
    decoded = {}
    with editing(folder := shutil.copytree(source, tmp_path / "fp8")) as (tensors, config):
        config |= {"quant_method": "fp8", "weight_block_size": block}
        for key in list(filter(is_routed_expert, tensors)):
            count, rows, columns = (stack := tensors[key].mT if transposed else tensors[key]).shape
            height, width = block or (rows, columns)
            scales = tensors[f"{key}_scale_inv"] = 0.01 + 0.01 * torch.rand(count, rows // height, -(-columns // width))
            factors = torch.kron(scales, torch.ones(1, height, width))[:, :, :columns]
            tensors[key] = (stack / factors).to(torch.float8_e4m3fn)
            decoded[key] = (tensors[key].float() * factors).mT if transposed else tensors[key].float() * factors
    assert error(folder, with_weights(source, decoded), 2) < 1e-4
    assert "Widened" not in caplog.text


def test_a_stack_with_a_scale_for_each_input_is_refused(saved, tmp_path):
    with editing(folder := shutil.copytree(saved("gpt_oss")[0], tmp_path / "fp8")) as (tensors, config):
        config["quant_method"], name = "fp8", "model.layers.0.mlp.experts.down_proj"
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.rand(6, 96, 1)}
    with pytest.raises(StartupError, match=f"a scale for each input .such as {name}"):
        build_model(folder)


def test_mxfp4_stays_packed(tmp_path, caplog):
    FAMILIES["gpt_oss"](source := tmp_path / "source", num_local_experts=4, num_experts_per_tok=4)  # with no near ties
    reference = with_weights(source, write_mxfp4(source, folder := tmp_path / "mxfp4"))
    assert error(folder, reference, 2) < 1e-4
    assert error(folder, reference, 2, enable_expert_parallel=True) < 1e-4
    gap, [model] = checks.rank_errors(folder, reference, 1, make_kernels=lambda: CpuKernels(torch.float32, 1))
    assert gap < 0.05
    assert model.layers[0].feed_forward.experts.nbytes < 4 * 3 * 256 * 96 * 6 / 8
    assert "Widened" not in caplog.text


@pytest.mark.parametrize(("name", "kind"), [("granitemoe", "int4"), ("glm4_moe", "int8")])
def test_rounding_takes_each_projection_alone_and_leaves_the_router(saved, tmp_path, name, kind):
    def rounded(key, weight):
        if weight.dim() == 3:
            parts = weight.flatten(0, 1).chunk(len(weight) * (2 if "input_linear" in key else 1))
            return torch.cat([rounded(key, part) for part in parts]).view(weight.shape)
        return ROUNDINGS["int8" if key == "lm_head.weight" else kind](weight, CPU).dequantize()

    folder = saved(name)[0]
    matrices = {key: part for key, part in read_tensors(folder).items() if part.dim() > 1}
    changed = {key: rounded(key, part) for key, part in matrices.items() if not re.search(r"router\.|\.gate\.", key)}
    reference = with_weights(shutil.copytree(folder, tmp_path / "rounded"), changed)
    assert error(folder, reference, 2, quantization=kind) < 1e-4
    assert error(folder, reference, 2, quantization=kind, enable_expert_parallel=True) < 1e-4


@pytest.mark.parametrize(("name", "counts"), [("qwen3_moe", [1, 2, 2, 2]), ("gpt_oss", [3, 3]), ("glm4_moe", [6, 6])])
def test_ranks_that_hold_whole_experts(saved, name, counts):
    gap, models = checks.rank_errors(*saved(name), len(counts), enable_expert_parallel=True)
    assert gap < 1e-4
    assert [model.layers[-1].feed_forward.experts.count for model in models] == counts


def test_every_rank_has_the_whole_checkpoints_digest(saved):
    config, kernels = (
        engine_config(saved("mixtral")[0], enable_expert_parallel=True),
        ReferenceKernels(CPU, torch.float32),
    )
    groups = ParallelGroup(0, 1), ParallelGroup(0, 2), ParallelGroup(1, 2)
    assert len({load_model(config, open_checkpoint(config), kernels, group).checkpoint_digest for group in groups}) == 1


def test_more_ranks_than_experts_are_refused(saved):
    options = {"group": ParallelGroup(0, 4), "enable_expert_parallel": True, "load_format": "dummy"}
    with pytest.raises(StartupError, match="3 experts are too few for 4 ranks"):
        build_model(saved("mixtral")[0], {"num_local_experts": 3}, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"decoder_sparse_step": 2, "mlp_only_layers": None, "norm_topk_prob": False, "attention_bias": True},
        {"use_sliding_window": True, "sliding_window": 9},
        {"num_experts": 0},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_settings_of_qwen3(tmp_path, settings):
    assert error(tmp_path, FAMILIES["qwen3_moe"](tmp_path, **settings)) < 1e-4


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_other_settings_of_glm(tmp_path):
    settings = {"n_shared_experts": 0, "first_k_dense_replace": 0, "norm_topk_prob": False, "use_qk_norm": False}
    assert error(tmp_path, FAMILIES["glm4_moe"](tmp_path, **settings, n_group=1, topk_group=1)) < 1e-4


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "experts for each token is 7 .* from 1 to 6"),
        ("mixtral", {"num_experts_per_tok": 0}, "experts for each token is 0"),
        ("mixtral", {"num_local_experts": "6"}, "number of experts is '6'|num_local_experts is '6'"),
        ("mixtral", {"num_local_experts": 5}, r"gate.weight is \[6, 256\], but config.json makes it \[5, 256\]"),
        ("granitemoe", {"intermediate_size": 64}, r"input_linear.weight is \[6, 192, 256\], .* \[6, 128, 256\]"),
        ("glm4_moe", {"n_group": 5}, "12 experts do not make 5 equal groups"),
        ("glm4_moe", {"topk_group": 5}, r"\(topk_group\) is 5"),
        ("glm4_moe", {"num_experts_per_tok": 7}, "from 1 to 6"),
    ],
)
def test_settings_that_cannot_be_right_are_named(saved, name, overrides, message):
    with pytest.raises(StartupError, match=message):
        build_model(saved(name)[0], overrides)


def test_a_missing_expert_is_named(saved, tmp_path):
    folder = shutil.copytree(saved("mixtral")[0], tmp_path / "model")
    edit_weights(folder, lambda tensors: {key: part for key, part in tensors.items() if "experts.4.w3" not in key})
    with pytest.raises(StartupError, match=r"lacks model.layers.0.mlp.experts.4.w3.weight"):
        build_model(folder)


def test_a_file_of_many_tensors_is_not_opened_for_each(tmp_path, monkeypatch):
    FAMILIES["mixtral"](tmp_path, num_local_experts=200, intermediate_size=4, num_hidden_layers=1)
    openings = []
    monkeypatch.setattr(weights, "safe_open", lambda *arguments: openings.append(1) or safe_open(*arguments))
    build_model(tmp_path)
    assert len(openings) < 5


def test_an_adapter_of_attention_and_of_dense_and_shared_mlps(saved, tmp_path):
    folder, model = saved("glm4_moe")
    linears = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
    reference = save_adapter(model, tmp_path, 0, target_modules=linears)
    adapter = read(tmp_path, room_of(folder))
    assert "layers.1.mlp.shared_experts.down_proj" in adapter.modules
    with open_engine(folder, enable_lora=True, kernels="reference") as engine:
        [answer] = run(engine, Request(0, checks.PROMPT, checks.SCORED, adapter=adapter))
    assert worst_error(reference, checks.PROMPT, answer) < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["mlp.experts.down_proj", "mlp.gate.weight"])
def test_an_adapter_of_a_stack_or_a_router_is_refused_by_name(saved, tmp_path, target):
    folder, model = saved("qwen3_moe")
    save_adapter(model, tmp_path, 0, target_modules=["q_proj"], target_parameters=[target])
    with pytest.raises(BadAdapter, match=f"target_parameters names '{target}'"):
        read(tmp_path, room_of(folder))


@pytest.mark.parametrize(
    ("module", "rank", "message"),
    [
        ("experts.3.w1", 8, "experts.3.w1' is among the routed experts"),
        ("experts.3.w1", 4096, "experts.3.w1' is among the routed experts"),  # the file is too large to be read
        ("gate", 8, "gate' is not one of this model's attention or MLP projections"),
    ],
)
def test_an_older_adapter_of_an_expert_or_a_router_is_refused_by_name(saved, tmp_path, module, rank, message):
    folder, model = saved("mixtral")
    save_adapter(model, tmp_path, 0, target_modules=["q_proj"])
    path = f"base_model.model.model.layers.0.block_sparse_moe.{module}"
    added = {f"{path}.lora_A.weight": torch.ones(rank, 256), f"{path}.lora_B.weight": torch.ones(96, rank)}
    edit_weights(tmp_path, lambda tensors: tensors | added, "adapter_model.safetensors")
    edit_config(tmp_path, "adapter_config.json", target_modules=["q_proj", "w1", "gate"])
    with pytest.raises(BadAdapter, match=message):
        read(tmp_path, room_of(folder))
