"""What a request's sequences are told, and the limits on its reply."""

import asyncio
import random
from dataclasses import replace

import pytest

from tercet.runtime.errors import InvalidRequest
from tercet.runtime.settings import HttpSettings
from tercet.v1.render_pb2 import DescribeResponse, GenerationDefaults
from tercet_gateway.api.openai.completions import CompletionRequest
from tercet_gateway.api.openai.completions_writer import CompletionFormat
from tercet_gateway.fleet.model import Model
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.request import Overrides
from tercet_gateway.serving.planning import Planner
from tests.shared.replies.harness import TOKENS


def planned(defaults=None, *, no_limit=False, **fields):
    request = CompletionRequest(**{"prompt": [1, 2, 3]} | fields).to_request(Overrides())
    request = replace(request, max_tokens=None) if no_limit else request  # as in chat
    model = Model("m", "m", 131072, DescribeResponse(defaults=defaults), TOKENS)
    return asyncio.run(Planner(None, None, HttpSettings(), random.Random()).plan(request, model))


def max_tokens(*arguments, **fields):
    return planned(*arguments, **fields).sequence(0).sampling.max_tokens


def test_only_a_prompts_first_sample_scores_it_and_the_others_wait_for_that():
    plan = planned(prompt=[[1, 2], [3, 4]], n=3, echo=True, logprobs=1)
    assert [index for index in range(6) if plan.sequence(index).sampling.HasField("prompt_logprobs")] == [0, 3]
    in_order = CompletionFormat(plan).in_order
    assert [delta.index for delta in in_order(map(Delta, [1, 3, 5, 1]))] == [3, 5]
    assert [delta.index for delta in in_order(map(Delta, [0, 2]))] == [0, 1, 1, 2]


@pytest.mark.parametrize(("fields", "most"), [({"n": 400, "logprobs": 20}, 124), ({"n": 16384}, 512)])
def test_a_whole_reply_has_a_limit_and_a_stream_has_none(fields, most):
    assert max_tokens(max_tokens=most, **fields) == most
    with pytest.raises(InvalidRequest, match=f"Set max_tokens to {most} or less"):
        planned(max_tokens=most + 1, **fields)
    assert max_tokens(max_tokens=most + 1, stream=True, **fields) == most + 1


def test_a_default_length_is_lowered_to_the_limit_unless_little_would_be_left():
    assert max_tokens(no_limit=True, logprobs=20) == (1 << 20) // 21
    with pytest.raises(InvalidRequest, match="the most is 1048576"):
        planned(no_limit=True, logprobs=20, n=400)


def test_the_operators_length_caps_a_request_and_the_models_does_not():
    assert max_tokens(GenerationDefaults(max_new_tokens=5), max_tokens=9) == 9
    assert max_tokens(GenerationDefaults(max_new_tokens=5, max_tokens_cap=5), max_tokens=9) == 5
