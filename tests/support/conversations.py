"""Clients that hold conversations, and note which version answers each turn."""

import contextlib
import itertools
import json
import time

from tests.support.load import under_load
from tests.support.processes import streamed_text


class Chat:
    """Each turn is streamed, by the next of the gateways."""

    def __init__(self, fronts, opening, model="quick"):
        self.fronts, self.model, self.messages = itertools.cycle(fronts), model, []
        self.opening, self.versions, self.fingerprints = opening, [], set()

    def turn(self, headers=None, **options):
        self.messages.append({"role": "user", "content": "Go on" if self.messages else self.opening})
        body = {"model": self.model, "messages": self.messages, "max_tokens": 4, "ignore_eos": True, "stream": True}
        response = next(self.fronts).http.post("/v1/chat/completions", json=body | options, headers=headers)
        assert response.status_code == 200, response.text
        events = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
        assert events[-1]["choices"][0]["finish_reason"] == "length", events[-1]
        [version] = {event["model"] for event in events}
        assert response.headers.get("x-model-version", version) == version
        self.messages.append({"role": "assistant", "content": streamed_text(events).strip()})
        self.versions.append(version)
        self.fingerprints |= {event["system_fingerprint"] for event in events}
        return version


@contextlib.contextmanager
def steady_chats(fronts, clients=2, turns=6):
    """Gives the conversations, as they begin. A failed request fails the test."""
    chats, numbers = [], itertools.count()

    def talk():
        chats.append(chat := Chat(fronts, f"Topic {id(chats)} {next(numbers)}"))
        for _ in range(turns):
            chat.turn()
            time.sleep(0.05)

    with under_load(*[talk] * clients):
        yield chats


def assert_none_moved(chats):
    moved = [chat.versions for chat in chats if len(set(chat.versions)) > 1 or len(chat.fingerprints) > 1]
    assert not moved, moved
