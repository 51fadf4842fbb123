"""Operations are compiled when first used, which must never be left to a request."""

import pytest

from tercet_worker.kernels.cpu import backend, program
from tests.support.families import FAMILIES
from tests.support.models import open_engine


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", {"enable_lora": True, "quantization": "int4"}),
        ("qwen3_next", {}),
        ("deepseek_v32", {}),
    ],
)
def test_warming_up_reaches_every_operation(tmp_path, monkeypatch, name, flags):
    prepared, prepare = set(), program.prepare
    for module in (program, backend):
        monkeypatch.setattr(module, "prepare", lambda kind: prepared.add(kind) or prepare(kind))
    FAMILIES[name](tmp_path)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
    with open_engine(tmp_path, enforce_eager=True, **limits, **flags) as engine:  # a recording would reach most
        engine.warm_up()
        when_ready = set(prepared)
        engine.profile_run()
    assert prepared == when_ready != set()
