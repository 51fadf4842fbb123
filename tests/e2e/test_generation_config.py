"""A checkpoint's `generation_config.json` gives the answer that transformers gives."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.support.processes import QUICK, Tercet

PROMPT, END = [504, 3108, 314, 4461], 2


@pytest.fixture(scope="module")
def configured(tmp_path_factory, quick_model, quick_worker):
    """Each ban is of what the model would say without it. With it comes transformers' answer to the prompt."""
    model = AutoModelForCausalLM.from_pretrained(quick_model, dtype=torch.float32)
    config = GenerationConfig(do_sample=False, max_length=50, min_new_tokens=3, eos_token_id=END)

    def answer():
        return model.generate(torch.tensor([PROMPT]), config, max_new_tokens=6)[0, len(PROMPT) :].tolist()

    config.suppress_tokens = answer()[:1]
    config.bad_words_ids = [[PROMPT[-1], answer()[0]]]
    config.bad_words_ids.append(answer()[1:3])
    expected = answer()
    config.stop_strings = ["tide tide tide tide tide"]
    folder = shutil.copytree(quick_model, tmp_path_factory.mktemp("configured") / "model")
    config.save_pretrained(folder)
    with (
        Tercet(folder.parent, "render", folder, *QUICK) as render,
        Tercet(folder.parent, "gateway", "--render", render.address, "--workers", quick_worker.address) as gateway,
    ):
        yield gateway.healthy(), expected


def choice(server, **fields):
    return server.post("/v1/completions", prompt=PROMPT, return_token_ids=True, **fields)["choices"][0]


def test_greedy_decoding_and_bans_are_transformers(configured):
    server, expected = configured
    assert choice(server, max_tokens=len(expected))["token_ids"] == expected
    assert choice(server, max_tokens=len(expected), temperature=2, seed=1)["token_ids"] != expected


def test_max_length_limits_only_a_request_with_no_limit_of_its_own(configured):
    assert configured[0].chat("Hi", max_tokens=None)["usage"]["total_tokens"] == 50
    assert configured[0].chat("Hi", max_tokens=40)["usage"]["completion_tokens"] == 40


def test_stop_strings_apply_unless_the_request_has_its_own(configured, hf_tokenizer):
    tides = {"allowed_token_ids": hf_tokenizer.encode(" tide"), "max_tokens": 9}
    assert choice(configured[0], **tides)["stop_reason"] == "tide tide tide tide tide"
    assert choice(configured[0], **tides, stop="ebb")["finish_reason"] == "length"


def test_min_new_tokens_applies_unless_the_request_has_its_own(configured):
    assert choice(configured[0], logit_bias={END: 100})["token_ids"].index(END) == 3
    assert choice(configured[0], logit_bias={END: 100}, min_tokens=0)["token_ids"] == [END]
