"""What grows with a request's lists is done off the event loop, which every other stream needs."""

import sys

import httpx
import pytest

from tercet.runtime.settings import GatewaySettings
from tercet.v1.model_pb2 import TASK_GENERATE, ModelCard
from tercet.v1.render_pb2 import DescribeResponse
from tercet_gateway.app import create_app
from tercet_gateway.fleet.model import Model
from tercet_gateway.serving.gateway import Gateway
from tests.shared.replies.harness import TOKENS

GROWING = {"_parse", "validate", "check_token_ids", "fit"}


async def called_on_the_loop(body):
    gateway = Gateway(GatewaySettings(render=["127.0.0.1:1"]))
    card = ModelCard(names=["m"], task=TASK_GENERATE)
    gateway.fleet.cards = lambda: {"m": card}
    gateway.fleet.model = lambda *_, **__: Model("m", "m", 4096, DescribeResponse(model=card), TOKENS)
    app, names = create_app(gateway), set()

    async def with_state(scope, receive, send):
        await app(scope | {"state": {}}, receive, send)

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("tercet"):
            names.add(frame.f_code.co_name)

    async with httpx.AsyncClient(transport=httpx.ASGITransport(with_state), base_url="http://localhost") as client:
        sys.setprofile(note)  # for this thread alone
        try:
            response = await client.post("/v1/completions/render", json=body)
        finally:
            sys.setprofile(None)
    assert response.status_code == 200, response.text
    return names & GROWING


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"prompt": [1, 2, 3]}, GROWING),  # for which a thread would cost more than it spares
        ({"prompt": [[7] * 200] * 1024}, set()),
        ({"prompt": [1], "allowed_token_ids": [7] * 262144}, set()),
    ],
    ids=["small", "prompts", "allowed ids"],
)
async def test_large_lists_are_read_and_checked_in_a_thread(body, expected):
    assert await called_on_the_loop(body) == expected
