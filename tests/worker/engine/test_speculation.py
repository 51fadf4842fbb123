"""Speculation changes no bit of an answer, saves steps where drafts are good, and stops where they are not."""

from dataclasses import replace

import pytest

from tercet.runtime.engine_args import SpeculativeConfig, parse_speculative_config
from tercet.runtime.errors import StartupError
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.engine.sequence import Sequence
from tercet_worker.engine.speculation.costs import AttentionCost, CostModel
from tercet_worker.engine.speculation.ngram import NgramProposer
from tests.support.models import open_engine, prose, run, save_tiny_llama

OFF, DRAFT = SpeculativeConfig("none"), SpeculativeConfig("draft_model", 4)
SAMPLINGS = [
    SamplingParams(60, logprobs=2),
    SamplingParams(60, temperature=0.7, top_k=20, top_p=0.9, logprobs=0, prompt_logprobs=0),
    SamplingParams(
        60, temperature=0.3, repetition_penalty=1.02, frequency_penalty=0.05, min_tokens=9, bad_words=[[30, 378]]
    ),
]


def test_ngram_on_the_real_model(chat_folder, hf_tokenizer):
    prompt = hf_tokenizer.encode(f"{prose(2)}\n" * 3)
    requests = [Request(0, prompt, replace(sampling, max_tokens=30), seed=3) for sampling in SAMPLINGS]
    with open_engine(chat_folder, speculation=OFF) as engine:
        plain = run(engine, *(replace(request, id=number) for number, request in enumerate(requests)))
        requests.append(Request(0, prompt, SamplingParams(30, stop_token_ids=frozenset({plain[0].token_ids[16]}))))
        plain += run(engine, requests[-1])
        assert engine.scheduler.stats.guessed_tokens == 0
    with open_engine(chat_folder) as engine:
        assert run(engine, requests[0]) == plain[:1]
        assert engine.scheduler.stats.accepted_tokens > 10
        assert [run(engine, request)[0] for request in requests[1:]] == plain[1:]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model, a draft that often agrees with it, and one that knows nothing of it."""
    folder = tmp_path_factory.mktemp("tiny")
    near = save_tiny_llama(folder / "model", num_hidden_layers=12, initializer_range=0.02, max_position_embeddings=4096)
    near.lm_head.weight *= 100
    near.model.embed_tokens.weight *= 4
    near.save_pretrained(folder / "model")
    near.model.layers, near.config.num_hidden_layers = near.model.layers[:2], 2
    near.save_pretrained(folder / "near")
    save_tiny_llama(folder / "unrelated", seed=1, num_hidden_layers=1)
    return folder


def batch():
    prompts = [[*range(5, 45)] * 2, [7, 8, 9] * 5, [*range(5, 45), 200]]
    return [Request(n, prompts[n % 3], replace(SAMPLINGS[n // 3], bad_words=()), seed=n) for n in range(9)]


@pytest.fixture(scope="module")
def plain(tiny):
    with open_engine(tiny / "model", speculation=OFF) as engine:
        return run(engine, *batch())


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize(
    "options",
    [{}, {"like_a_gpu": True}, {"num_gpu_blocks_override": 12, "block_size": 16}, {"max_num_batched_tokens": 7}],
    ids=str,
)
def test_no_answer_changes(tiny, plain, method, options):
    asked = (
        {"speculation": DRAFT, "draft_folder": tiny / "near"}
        if method == "draft_model"
        else {"speculation": parse_speculative_config({"method": "ngram", "prompt_lookup_min": 1})}
    )
    with open_engine(tiny / "model", **asked, **options) as engine:
        assert [answer for start in range(0, 9, 3) for answer in run(engine, *batch()[start : start + 3])] == plain
        assert [run(engine, request)[0] for request in batch()] == plain
        stats = engine.scheduler.stats
    assert 0 < stats.accepted_tokens < stats.guessed_tokens


def test_a_draft_that_is_the_model_itself_is_never_wrong(tiny, monkeypatch):
    """So its cache is right, after a cached prefix and a preemption too."""
    monkeypatch.setattr("tercet_worker.engine.speculation.planner._SAFETY_FACTOR", 0.01)
    options = {"num_gpu_blocks_override": 12, "block_size": 16, "max_num_batched_tokens": 30}
    with open_engine(tiny / "model", speculation=DRAFT, draft_folder=tiny / "model", **options) as engine:
        run(engine, *batch())
        stats = engine.scheduler.stats
    assert stats.accepted_tokens == stats.guessed_tokens > 200
    assert stats.preemptions > 0


def test_it_backs_off_from_bad_drafts_and_from_a_busy_step(tiny):
    with open_engine(tiny / "model", speculation=DRAFT, draft_folder=tiny / "unrelated") as engine:
        run(engine, Request(0, [5, 6], SamplingParams(400, temperature=1)))
        assert 0 < engine.scheduler.stats.guessed_tokens < 50
    repeating = SamplingParams(50, logit_bias={9: 100.0})
    with open_engine(tiny / "model") as engine:
        run(engine, *(Request(number, [9] * 4, repeating) for number in range(20)))
        assert engine.scheduler.stats.guessed_tokens == 0
        run(engine, Request(0, [9] * 4, repeating))
        assert engine.scheduler.stats.accepted_tokens > 30


@pytest.mark.parametrize("options", [{}, {"speculation": DRAFT}], ids=["ngram", "draft"])
def test_it_backs_off_where_attention_makes_a_draft_token_cost_a_whole_step(tiny, options):
    """Perfect drafts, on a context so long that a row costs several times as much as reading the weights."""
    if options:
        options = options | {"draft_folder": tiny / "near"}
    repeating = SamplingParams(40, logit_bias={9: 100.0})
    with open_engine(tiny / "model", **options) as engine:
        run(engine, Request(0, [9] * 4000, repeating))
        assert engine.scheduler.stats.guessed_tokens == 0
        run(engine, Request(0, [9] * 4, repeating))
        assert engine.scheduler.stats.accepted_tokens > 15


def test_a_row_costs_the_experts_that_no_other_row_has_read():
    costs = CostModel(4, 0.1, expert_share=0.8, expert_chance=0.25)
    assert costs.step_time(1) == pytest.approx(CostModel(4, 0.1).step_time(1))
    for rows in (1, 5):
        assert costs.row_time(rows) == pytest.approx(costs.step_time(rows + 1) - costs.step_time(rows))
    assert [costs.row_time(1), costs.row_time(100)] == pytest.approx([0.7, 0.25])


def test_a_window_bounds_what_attention_costs():
    cost = AttentionCost(0.5, [0, 100, 100])
    assert [cost(10), cost(1000)] == [15, 600]
    assert AttentionCost(0.5, [], states=7)(1000) == 7


@pytest.mark.parametrize(
    ("token_ids", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [4, 9, 2]),  # the longer match wins over the later
        ([2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [5, 1, 2]),
        ([5, 1, 2, 1, 2], [1, 2, 1]),
        ([2, 3, 60000, -1, -2, 2, 3], [60000]),
        ([1, 2, 3, 4, 3], []),
    ],
)
def test_what_the_ngram_proposer_proposes(token_ids, draft):
    proposer, sequence = NgramProposer(2, 4, 3), Sequence(Request(0, token_ids, SamplingParams(9)))
    assert (proposer.acceptance_rate(sequence) > 0, list(proposer.propose({sequence: 3})[0])) == (bool(draft), draft)


def test_a_draft_with_another_vocabulary_is_refused(tiny, tmp_path):
    save_tiny_llama(tmp_path, vocab_size=300)
    with (
        pytest.raises(StartupError, match="same vocabulary"),
        open_engine(tiny / "model", speculation=DRAFT, draft_folder=tmp_path),
    ):
        pass


@pytest.mark.parametrize(
    ("given", "outcome"),
    [
        ({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2}, SpeculativeConfig("ngram", 4, 2, 2)),
        ({"model": "ngram", "prompt_lookup_min": 8}, SpeculativeConfig("ngram", 11, 8, 8)),
        ({"model": "org/small"}, SpeculativeConfig("draft_model", 5, model="org/small")),
        ({"method": "eagle", "model": "org/head"}, "method must be"),
        ({"method": "ngram", "disable_by_batch_size": 4}, "disable_by_batch_size"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "from 1 to 64"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "more than"),
        ({"method": "draft_model"}, "needs a model"),
    ],
)
def test_the_flag(given, outcome):
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            parse_speculative_config(given)
    else:
        assert parse_speculative_config(given) == outcome
