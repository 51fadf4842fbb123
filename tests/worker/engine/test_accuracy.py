"""Against transformers in float32."""

import pytest
import torch

from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.engine.sampling import logprobs
from tercet_worker.kernels.reference import ReferenceKernels
from tests.support.models import needs_gpu, open_engine, prose, run, save_tiny_llama, worst_error

SCORED = SamplingParams(12, temperature=1.0, logprobs=5, prompt_logprobs=5)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"kernels": "cpu"}, 2000),
        ({"kernels": "cpu", "dtype": "float16"}, 300),
        ({"kernels": "reference", "dtype": "float32"}, 300),
    ],
    ids=str,
)
def test_logprobs_on_short_and_long_prompts(chat_folder, hf_model, hf_tokenizer, options, length):
    chat = [{"role": "user", "content": "Name three rivers."}]
    prompts = [
        hf_tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"],
        hf_tokenizer.encode(prose(200))[:length],
    ]
    assert len(prompts[1]) == length
    with open_engine(chat_folder, **options) as engine:
        answers = run(engine, *(Request(number, prompt, SCORED) for number, prompt in enumerate(prompts)))
    errors = [worst_error(hf_model, prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    print(options, errors)
    assert max(errors) < 0.05


@pytest.mark.parametrize("kernels", ["cpu", "reference", pytest.param("auto", marks=needs_gpu)])
@pytest.mark.parametrize(
    "variant",
    [
        {"tie_word_embeddings": True, "dtype": torch.bfloat16},
        {"attention_bias": True, "mlp_bias": True, "shard": "100KB"},
        {"head_dim": 32, "num_key_value_heads": 6, "dtype": torch.float16},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ],
    ids=["tied", "biased and sharded", "wide heads", "llama3", "linear"],
)
def test_llama_variants(tmp_path, kernels, variant):
    reference = save_tiny_llama(tmp_path, **variant)
    prompt = torch.randint(301, (150,)).tolist()
    with open_engine(
        tmp_path, kernels=kernels, dtype="auto" if kernels == "cpu" else "float32", max_num_batched_tokens=64
    ) as engine:
        [answer] = run(engine, Request(0, prompt, SCORED))
    assert worst_error(reference, prompt, answer) < 0.01


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"logit_bias": {5: 2.0, 9: 1.5}}, {"sequence_bias": [[[5], 2.0], [[9], 1.5]]}),
        ({"allowed_token_ids": range(10)}, {"suppress_tokens": list(range(10, 301))}),
        (
            {"allowed_token_ids": range(1, 5), "bad_words": [[1], [2, 2], [3, 3], [4, 2, 3]]},
            {"suppress_tokens": [0, *range(5, 301)], "bad_words_ids": [[1], [2, 2], [3, 3], [4, 2, 3]]},
        ),
        (  # the prompt ends with 128 and 129
            {"allowed_token_ids": range(1, 5), "banned_sequences": [[1], [129, 2], [128, 129, 3], [129, 4, 4], [2, 2]]},
            {
                "suppress_tokens": [0, 1, *range(5, 301)],
                "bad_words_ids": [[129, 2], [128, 129, 3], [129, 4, 4], [2, 2]],
            },
        ),
        (
            {"logit_bias": {7: 50.0}, "stop_token_ids": frozenset({7}), "min_tokens": 6},
            {"sequence_bias": [[[7], 50.0]], "eos_token_id": 7, "min_new_tokens": 6},
        ),
    ],
    ids=["plain", "repetition", "bias", "allowed", "bad words", "banned sequences", "min tokens"],
)
def test_greedy_tokens_equal_those_of_generate(tmp_path, ours, theirs):
    reference, prompt = save_tiny_llama(tmp_path, eos_token_id=None), list(range(100, 130))
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False, **theirs)[0, 30:].tolist()
    with open_engine(tmp_path) as engine:
        plain, answer = run(
            engine, Request(0, prompt, SamplingParams(40)), Request(1, prompt, SamplingParams(40, **ours))
        )
    assert answer.token_ids == expected
    assert (answer.token_ids == plain.token_ids) == (not ours)


@pytest.mark.parametrize(("presence", "frequency"), [(0.6, 0), (0, 0.3), (-0.5, 0.2)])
def test_presence_and_frequency_follow_openais_formula(tmp_path, presence, frequency):
    reference, prompt, expected = save_tiny_llama(tmp_path), [1, 2, 3] * 5, []
    for _ in range(40):
        counts = torch.tensor(expected, dtype=torch.int64).bincount(minlength=301)
        logits = (
            reference(torch.tensor([prompt + expected])).logits[0, -1] - counts * frequency - (counts > 0) * presence
        )
        expected.append(int(logits[:8].argmax()))
    sampling = SamplingParams(40, presence_penalty=presence, frequency_penalty=frequency, allowed_token_ids=range(8))
    with open_engine(tmp_path) as engine:
        assert run(engine, Request(0, prompt, sampling))[0].token_ids == expected


def test_the_ranks_of_named_tokens():
    kernels, row = ReferenceKernels(torch.device("cpu"), torch.float32), torch.tensor([[-3.0, -1.0, -2.0, -2.0, -9.0]])
    [report] = logprobs.gather_logprobs(kernels, row, torch.tensor([0]), 0, [4, 3, 1, 2])()
    assert report == ([0, 4, 3, 1, 2], [-3, -9, -2, -1, -2], [4, 5, 2, 1, 2])
