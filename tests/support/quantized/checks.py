"""What must hold for a checkpoint in any format. A `reference` is transformers' model with the decoded weights."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import torch

from tercet.runtime.engine_args import SpeculativeConfig
from tercet_worker.config import LoraWeights
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.engine.speculation.ngram import NgramProposer
from tests.support.models import build_model, open_engine, run, worst_error
from tests.support.ranks import thread_groups
from tests.worker.models.test_families import logits_of

PROMPT = torch.randint(3, 250, (40,), generator=torch.Generator().manual_seed(0)).tolist()
SCORED = SamplingParams(4, logprobs=3, prompt_logprobs=3)


def logprob_error(folder, reference, **options):
    with open_engine(folder, **options) as engine:
        [answer] = run(engine, Request(0, PROMPT, SCORED))
    return worst_error(reference, PROMPT, answer)


def assert_same_bits(folder, **options):
    """On the cpu back end: alone, batched, cached, speculated and resumed."""
    request = Request(0, PROMPT, SamplingParams(16, temperature=0.8, logprobs=2), seed=7)
    options |= {"speculation": SpeculativeConfig("none"), "num_threads": 1}
    with open_engine(folder, **options) as engine:
        [alone] = run(engine, request)
    others = [Request(n, PROMPT[n : 5 * n], SamplingParams(3 * n)) for n in range(1, 7)]
    options |= {"speculation": SpeculativeConfig("ngram"), "num_threads": 2, "max_num_batched_tokens": 37}
    with open_engine(folder, **options) as engine:
        batched = run(engine, *others[:3], request, *others[3:])[3]
        [cached] = run(engine, request)
        [rest] = run(engine, replace(request, output_token_ids=alone.token_ids[:9]))

        def propose(_, wanted):  # a random model repeats nothing, so its drafts come from the answer
            return [alone.token_ids[sequence.num_output :][:count] for sequence, count in wanted.items()]

        accepted_before = engine.scheduler.stats.accepted_tokens
        with patch.multiple(NgramProposer, propose=propose, acceptance_rate=lambda *_: 0.99):
            [speculated] = run(engine, request)
        assert engine.scheduler.stats.accepted_tokens > accepted_before + 5
    assert cached.cached_tokens > 0
    assert len(alone.token_ids) == 16
    assert alone == batched == cached == speculated
    assert (rest.token_ids, rest.logprobs) == (alone.token_ids[9:], alone.logprobs[9:])


def rank_errors(folder, reference, size=2, **options):
    """The largest gap in any rank's logits, and the ranks' models."""
    kernels = options.pop("make_kernels", lambda: None)
    models = [build_model(folder, group=group, kernels=kernels(), **options) for group in thread_groups(size)]
    expected = reference(torch.tensor([PROMPT])).logits[0]
    with ThreadPoolExecutor(size) as threads:
        gaps = [(logits - expected).abs().max() for logits in threads.map(logits_of, models, [PROMPT] * size)]
    for model in models:
        model.kernels.close()
    return float(torch.stack(gaps).max()), models


def adapter_errors(folder, reference, **options):
    """In one batch: of a request with an adapter on every linear layer, and of one with none."""
    merged, modules, generator = deepcopy(reference), {}, torch.Generator().manual_seed(0)
    for name, module in merged.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            sizes = (4, module.in_features), (module.out_features, 4)
            down, up = ((0.1 * torch.randn(size, generator=generator)).half().float() for size in sizes)
            module.weight += up @ down
            modules[name] = down.numpy(), up.numpy()
    requests = Request(0, PROMPT, SCORED, adapter=LoraWeights("a", modules)), Request(1, PROMPT, SCORED)
    with open_engine(folder, enable_lora=True, **options) as engine:
        adapted, plain = run(engine, *requests)
    return worst_error(merged, PROMPT, adapted), worst_error(reference, PROMPT, plain)
