import pytest
import torch

from tercet_worker.distributed.group import SINGLE_RANK
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.loading import backends
from tests.support.models import weightless_config


@pytest.mark.parametrize(
    ("model_type", "asked", "served"),
    [("llama", "auto", torch.float16), ("gemma3_text", "auto", torch.bfloat16), ("gemma2", "float16", torch.float16)],
)
def test_a_gpu_keeps_a_checkpoints_float16_unless_the_model_overflows_it(
    tmp_path, monkeypatch, model_type, asked, served
):
    for name in ("is_available", "is_bf16_supported", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: True)
    monkeypatch.setattr(backends, "_for_gpu", lambda _, __, dtype, ___: ReferenceKernels(torch.device("cpu"), dtype))
    config = weightless_config(tmp_path, {"model_type": model_type}, dtype=asked, num_threads=torch.get_num_threads())
    assert backends.choose(config, torch.float16, SINGLE_RANK).dtype == served
