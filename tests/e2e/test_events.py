"""Events that are filled in from a form are the ones that the dialect would have written."""

import pytest

from tests.support.processes import QUICK, Tercet

WRITTEN_OUT = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}  # these are never filled in
CHAT = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def front(tmp_path_factory, quick_model, quick_worker):
    """Its --client-timeout is shorter than any of these replies, none of which has a write that waits."""
    folder = tmp_path_factory.mktemp("front")
    with Tercet(folder, "render", quick_model, *QUICK, "--reasoning-parser", "qwen3") as render:
        flags = "--render", render.address, "--workers", quick_worker.address, "--client-timeout", 0.005
        with Tercet(folder, "gateway", *flags) as gateway:
            yield gateway.healthy()


def by_choice(events):
    kept = [{**event, "created": 0, "usage": None} for event in events if event["choices"]]
    return sorted(kept, key=lambda event: event["choices"][0]["index"])


@pytest.mark.parametrize(
    ("path", "body", "keys"),
    [
        ("/v1/completions", {"prompt": ["One", "Two"], "echo": True}, {"content"}),
        (*CHAT, {"content"}),
        (CHAT[0], CHAT[1] | {"stream_interval": 3, "stop": ["never said"]}, {"content"}),
        (CHAT[0], CHAT[1] | {"structured_outputs": {"regex": r'["\\\n龘🦉]{200}'}}, {"content"}),
        (
            CHAT[0],
            {
                "messages": [*CHAT[1]["messages"], {"role": "assistant", "content": "<think>Well"}],
                "continue_final_message": True,
                "add_generation_prompt": False,
                "thinking_token_budget": 20,
            },
            {"content", "reasoning"},
        ),
    ],
)
def test_forms_change_nothing(front, path, body, keys):
    body = body | {"max_tokens": 60, "ignore_eos": True, "seed": 3, "n": 2, "request_id": '"%b\\'}
    filled = by_choice(front.stream(path, **body))
    assert filled == by_choice(front.stream(path, **body, **WRITTEN_OUT))
    deltas = [event["choices"][0]["delta"] for event in filled]
    assert {key for key in ("content", "reasoning") if sum(bool(delta.get(key)) for delta in deltas) > 8} == keys
