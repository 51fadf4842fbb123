"""The official clients, set to check every reply and event against their own types."""

import anthropic
import openai

from tests.support.processes import strict_json

IMPASSE = {"structured_outputs": {"regex": "ab"}, "allowed_token_ids": [81]}
"""Fails once the reply has begun: only "a" is allowed."""
_STRICT = {"max_retries": 0, "_strict_response_validation": True}


def openai_client(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **_STRICT)


def anthropic_client(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, timeout=200, **_STRICT)


def named_events(server, path, **body):
    """Yields each event of a Responses or Messages stream, and checks the framing."""
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        assert response.headers["content-type"].startswith("text/event-stream")
        pending = b""
        for piece in response.iter_bytes():
            *events, pending = (pending + piece).split(b"\n\n")
            for name, data in (event.decode().split("\n") for event in events):
                event = strict_json(data.removeprefix("data: "))
                assert name == f"event: {event['type']}"
                yield event
        assert not pending


def without(value, *keys):
    """For comparing replies, whose ids and times differ."""
    if isinstance(value, dict):
        return {key: without(item, *keys) for key, item in value.items() if key not in keys}
    return [without(item, *keys) for item in value] if isinstance(value, list) else value
