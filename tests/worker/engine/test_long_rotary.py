"""Phi-3's rotary factors depend on a sequence's length, as they do in transformers' `generate`."""

from dataclasses import replace

import pytest
import torch

from tercet.runtime.engine_args import SpeculativeConfig
from tercet_worker.engine.messages import Request, SamplingParams
from tests.support.families import FAMILIES, VOCAB_SIZE
from tests.support.models import open_engine, run
from tests.support.pooling_models import assert_match, open_pooler, pool
from tests.support.stepwise import worst_stepwise_error

SHORT = 40
TEXT = torch.randint(VOCAB_SIZE, (60,), generator=torch.Generator().manual_seed(1)).tolist()
SAMPLING = SamplingParams(8, logprobs=3, prompt_logprobs=0)
# One stays short, two outgrow the short factors, and two begin long. All have the same first blocks.
REQUESTS = [Request(n, TEXT[:length], SAMPLING) for n, length in enumerate((33, 36, SHORT, SHORT + 1, 60))]


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    return folder, FAMILIES["phi3"](folder, original_max_position_embeddings=SHORT)


@pytest.fixture(scope="module")
def alone(phi3):
    with open_engine(phi3[0], enable_prefix_caching=False, speculation=SpeculativeConfig("none")) as engine:
        return [run(engine, request)[0] for request in REQUESTS]


def test_short_and_long_requests_match_transformers(phi3, alone):
    for request, answer in zip(REQUESTS, alone, strict=True):
        prompt = torch.tensor([request.prompt_token_ids])
        generated = phi3[1].generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, eos_token_id=None
        )
        assert answer.token_ids == generated[0, prompt.shape[1] :].tolist()
        assert worst_stepwise_error(phi3[1], request.prompt_token_ids, answer) < 0.01


@pytest.mark.parametrize(
    "options",
    [{}, {"like_a_gpu": True}, {"num_gpu_blocks_override": 6, "max_num_batched_tokens": 7}, {"draft": True}],
    ids=str,
)
def test_the_cache_preemption_and_speculation_change_no_bit(phi3, alone, monkeypatch, options):
    if "draft" in options:
        monkeypatch.setattr("tercet_worker.engine.speculation.planner._SAFETY_FACTOR", 0.01)
        options = {"speculation": SpeculativeConfig("draft_model", 4), "draft_folder": phi3[0]}
    unscored = [replace(request, sampling=replace(SAMPLING, prompt_logprobs=None)) for request in REQUESTS]
    with open_engine(phi3[0], block_size=16, **options) as engine:
        assert run(engine, *REQUESTS) == alone
        cached = run(engine, *unscored)
        load = engine.scheduler.stats
    assert cached == [replace(answer, prompt_logprobs=[]) for answer in alone]
    assert any(answer.cached_tokens for answer in cached)
    assert load.accepted_tokens > 0 or "draft_folder" not in options


def test_a_reply_resumes_elsewhere_with_the_same_bits(phi3, alone):
    request, whole = replace(REQUESTS[1], sampling=replace(SAMPLING, prompt_logprobs=None)), alone[1]
    with open_engine(phi3[0], block_size=16) as engine:
        for done in range(1, 8):
            [rest] = run(engine, replace(request, output_token_ids=whole.token_ids[:done]))
            assert (rest.token_ids, rest.logprobs) == (whole.token_ids[done:], whole.logprobs[done:])


def test_a_short_request_gets_the_same_answer_whatever_the_context(phi3, alone):
    with open_engine(phi3[0], max_model_len=SHORT) as engine:
        [answer] = run(engine, REQUESTS[0])
    assert answer.logprobs == alone[0].logprobs[: SHORT - 33]


@pytest.mark.parametrize("native", [True, False])
def test_each_input_of_an_embedder_gets_its_own_factors(tmp_path, native):
    activation = "silu" if native else "gelu"
    reference = FAMILIES["phi3"](tmp_path, original_max_position_embeddings=SHORT, hidden_act=activation)
    inputs = [TEXT[:length] for length in (SHORT + 2, SHORT, 36)]
    expected = [reference.model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in inputs]
    with open_pooler(tmp_path, convert="embed") as loaded:
        assert loaded.engine.model.recordable == native
        assert_match(pool(loaded, inputs), [vector / vector.norm() for vector in expected], 1e-3)
