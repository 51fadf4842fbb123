"""A seeded request gives the same bits whatever happens around it. Answers compare tokens and logprobs with `==`."""

import re
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.engine.sampling.sampler import uniform
from tests.support.folders import edit_config
from tests.support.models import open_engine, prose, run

SAMPLING = SamplingParams(
    40, temperature=0.9, top_k=200, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2, logprobs=5
)


@pytest.fixture(scope="module")
def folder(chat_folder, tmp_path_factory):
    """The real model's first four layers. The other 26 have the same shapes, and so run the same code."""
    folder = tmp_path_factory.mktemp("layers")
    for path in chat_folder.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    edit_config(folder, num_hidden_layers=4)
    weights = load_file(chat_folder / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if not re.search(r"layers\.([4-9]|\d\d)\.", name)}
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def request_(hf_tokenizer):
    return Request(0, hf_tokenizer.encode(prose(12))[:110], SAMPLING, seed=7)


@pytest.fixture(scope="module")
def scored(request_):
    return replace(request_, sampling=replace(SAMPLING, prompt_logprobs=2))


@pytest.fixture(scope="module")
def others(hf_tokenizer):
    return [
        Request(
            n,
            hf_tokenizer.encode(prose(1 + n % 7, seed=n)),
            SamplingParams(20 + 3 * n, temperature=n % 2, logprobs=n % 3 or None),
        )
        for n in range(1, 16)
    ]


@pytest.fixture(scope="module")
def alone(folder, scored):
    with open_engine(folder) as engine:
        [answer] = run(engine, scored)
    assert (len(answer.token_ids), len(answer.logprobs), len(answer.prompt_logprobs)) == (40, 40, 109)
    return answer


@pytest.mark.parametrize("like_a_gpu", [False, True], ids=["plain", "overlapped and padded"])
def test_among_fifteen_others(folder, scored, others, alone, like_a_gpu):
    with open_engine(folder, like_a_gpu=like_a_gpu, max_num_seqs=16) as engine:
        assert run(engine, *others[:9], scored, *others[9:])[9] == alone


@pytest.mark.parametrize(
    "options",
    [
        *({"max_num_batched_tokens": size} for size in (1, 7, 33, 109)),
        {"enable_chunked_prefill": False, "max_model_len": 256},
        {"num_threads": 2, "block_size": 16},
        {"like_a_gpu": True, "max_num_batched_tokens": 50, "max_num_seqs": 2},
        {"num_threads": 3, "enforce_eager": True, "enable_prefix_caching": False},
    ],
    ids=str,
)
def test_at_any_chunk_size_or_setting(folder, scored, alone, options):
    with open_engine(folder, **options) as engine:
        assert run(engine, scored) == [alone]


def test_from_the_prefix_cache(folder, request_, alone):
    with open_engine(folder) as engine:
        first, same_step = run(engine, request_, replace(request_, id=1))
        [later] = run(engine, request_)
    assert [answer.cached_tokens for answer in (first, same_step, later)] == [0, 96, 96]
    assert first == same_step == later == replace(alone, prompt_logprobs=[])


@pytest.mark.parametrize(
    "options", [{}, {"enable_prefix_caching": False}, {"like_a_gpu": True, "max_num_seqs": 4}], ids=str
)
def test_after_preemption(folder, scored, alone, options):
    earlier = Request(1, list(range(1000, 1060)), SamplingParams(100))
    with open_engine(folder, num_gpu_blocks_override=7, **options) as engine:
        assert run(engine, earlier, scored)[1] == alone
        assert engine.scheduler.stats.preemptions > 0  # of the later of the two, which is ours


def test_resumed_from_its_output(folder, request_, alone):
    with open_engine(folder) as engine:
        [rest] = run(engine, replace(request_, output_token_ids=alone.token_ids[:17]))
    assert (rest.token_ids, rest.logprobs, rest.finish) == (alone.token_ids[17:], alone.logprobs[17:], alone.finish)


def test_another_seed_or_choice_is_another_answer(folder, request_, alone):
    with open_engine(folder) as engine:
        answers = run(engine, replace(request_, seed=8), replace(request_, id=1, choice_index=1))
    assert len({tuple(answer.token_ids) for answer in [alone, *answers]}) == 3


def test_random_numbers_are_uniform():
    numbers = sorted(
        uniform(seed, choice, position) for seed in (0, -(2**63)) for choice in range(50) for position in range(100)
    )
    assert max(abs(number - rank / 10000) for rank, number in enumerate(numbers)) < 0.02
