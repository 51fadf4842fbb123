"""Draft heads on the Triton kernels: on the card, with graphs, if there is one, else under the interpreter."""

from dataclasses import replace

import pytest

from tercet.runtime.engine_args import SpeculativeConfig
from tercet_worker.engine.messages import Request, SamplingParams
from tests.support.draft_heads import draft_errors, drafting_always, save_eagle3, save_with_prediction_layer
from tests.support.families import FAMILIES
from tests.support.models import needs_gpu, open_engine, run

OFF, MTP, EAGLE3 = SpeculativeConfig("none"), SpeculativeConfig("mtp", 3), SpeculativeConfig("eagle3", 3)
OPTIONS = {"kernels": "triton", "dtype": "float16", "deterministic": True, "like_a_gpu": True, "block_size": 16}
OPTIONS |= {"max_model_len": 64, "num_threads": 1, "max_num_seqs": 16, "max_num_batched_tokens": 24}
PROMPT = [(37 * n + 11) % 251 for n in range(43)]
# With so few tokens to choose from, a random head is often right and often wrong.
GREEDY = SamplingParams(9, logprobs=2, allowed_token_ids=[5, 7])


def answers_of(engine):
    """Greedy and sampled, of prompts that are read in chunks and share blocks."""
    prompts = [PROMPT, [*PROMPT[:32], 3, 4], [*PROMPT[:20], 6], PROMPT[30:], [*PROMPT[:32], 8], PROMPT[9:]]
    samplings = GREEDY, replace(GREEDY, temperature=1.5)
    return run(engine, *(Request(n, prompt, samplings[n % 2], seed=n) for n, prompt in enumerate(prompts)))


def saved(name, folder):
    if name != "llama":
        return save_with_prediction_layer(name, folder), {"speculation": MTP}
    reference = save_eagle3(FAMILIES[name](folder), folder / "head", layers=[0, 1], known=40)
    return reference, {"speculation": EAGLE3, "draft_folder": folder / "head"}


def test_a_head_drafts_what_transformers_layers_do(tmp_path):
    reference, asked = saved("llama", tmp_path)
    with open_engine(tmp_path, **OPTIONS | asked) as engine, drafting_always(2) as rows:
        run(engine, Request(0, PROMPT[:6], replace(GREEDY, max_tokens=4)))
    assert draft_errors(reference, rows).max() < 0.05


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "glm4_moe", "qwen3_5_text", "deepseek_v3"])
def test_a_head_changes_no_bit(tmp_path, name):
    reference, asked = saved(name, tmp_path)
    with open_engine(tmp_path, speculation=OFF, **OPTIONS) as engine:
        plain = answers_of(engine)
    with open_engine(tmp_path, **OPTIONS | asked) as engine, drafting_always() as rows:
        engine.warm_up()
        assert answers_of(engine) == plain
        assert engine.scheduler.stats.accepted_tokens > 5
    assert draft_errors(reference, rows).median() < 0.05
