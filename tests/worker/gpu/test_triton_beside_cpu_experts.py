"""`--cpu-experts` on a real card."""

import pytest
import torch

from tercet_worker.engine.messages import Request, SamplingParams
from tests.support.families import FAMILIES
from tests.support.models import needs_gpu, open_engine, run, worst_error

pytestmark = needs_gpu
PROMPT = list(range(5, 75))
BESIDE = {"kernels": "triton", "dtype": "float16", "cpu_experts": True, "deterministic": True}
# Every expert is chosen, so that 16 bits can change no choice.
SETTINGS = {"gpt_oss": {"num_experts_per_tok": 6}, "glm4_moe": {"num_experts_per_tok": 12, "topk_group": 4}}


@pytest.mark.parametrize(("name", "quantization"), [("gpt_oss", None), ("glm4_moe", None), ("glm4_moe", "int8")])
def test_triton_with_experts_on_the_cpu_matches_transformers(tmp_path, name, quantization):
    reference = FAMILIES[name](tmp_path, **SETTINGS[name])
    request = Request(0, PROMPT, SamplingParams(12, logprobs=3, prompt_logprobs=3))
    others = [Request(n, PROMPT[n : 9 * n], SamplingParams(3 * n)) for n in range(1, 7)]
    with open_engine(tmp_path, quantization=quantization, **BESIDE) as engine:
        assert engine.model.kernels.name == "triton"
        [alone], batched = run(engine, request), run(engine, *others, request)[-1]
    assert worst_error(reference, PROMPT, alone) < (0.1 if quantization else 0.02)
    assert alone == batched


def test_triton_holds_none_of_the_experts(tmp_path):
    FAMILIES["mixtral"](tmp_path, intermediate_size=8192)
    before = torch.cuda.memory_allocated()
    with open_engine(tmp_path, load_format="dummy", **BESIDE) as engine:
        assert len(run(engine, Request(0, PROMPT, SamplingParams(4)))[0].token_ids) == 4
        assert torch.cuda.memory_allocated() - before < 0.5 * (2 * 6 * 3 * 256 * 8192 * 2)
