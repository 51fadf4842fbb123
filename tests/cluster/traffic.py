"""Seeded chats, streamed through the OpenAI client with no retries."""

import itertools
import secrets
import threading
import time

from tests.support.models import prose

CLIENTS, _CHATS, _TOKENS = 4, 12, 400


def stream_chat(client, seed):
    """Odd seeds have long prompts, of many cache blocks. Half of those are salted, so that no cache has them."""
    chunks = client.chat.completions.create(
        model="quick",
        messages=[{"role": "user", "content": prose(60 if seed % 2 else 2, seed)}],
        seed=seed,
        temperature=1,
        max_tokens=_TOKENS,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True} | ({"cache_salt": secrets.token_hex()} if seed % 4 == 1 else {}),
    )
    *parts, last = chunks
    assert (parts[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", _TOKENS)
    return "".join(part.choices[0].delta.content or "" for part in parts)


def undisturbed_texts(client):
    return [stream_chat(client, seed) for seed in range(_CHATS)]


class Traffic:
    """Streams the chats again and again. On leaving, it fails if any failed, or differed from its `expected` text."""

    def __init__(self, client, expected):
        self._client, self._expected, self._seeds = client, expected, itertools.count()
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, daemon=True) for _ in range(CLIENTS)]
        self.seconds, self._faults = [], []
        """How long each finished stream took."""

    def _run(self):
        while not self._stopping.is_set():
            seed, began = next(self._seeds) % len(self._expected), time.monotonic()
            try:
                assert stream_chat(self._client, seed) == self._expected[seed], "another text"
            except Exception as error:
                self._faults.append(f"{time.strftime('%X')} seed {seed}: {error!r:.300}, from {error.__cause__!r}")
                time.sleep(1)
            self.seconds.append(time.monotonic() - began)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        if failure:
            print(*self._faults, sep="\n")
            return
        for thread in self._threads:
            thread.join()
        print(f"{len(self.seconds)} streams, {len(self._faults)} lost, the longest {max(self.seconds):.1f} s")
        assert not self._faults, "\n".join(self._faults)
