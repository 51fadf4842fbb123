"""Embedding texts of mixed lengths over HTTP, against `SentenceTransformer.encode` in this process."""

import argparse
import base64
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from harness import post, row, serve

_TEXTS, _PER_REQUEST = 1000, 32
_PROSE = [word for word in " ".join(topics.values()).split() if word.isalpha()]  # Python's own manual


def make_texts() -> list[str]:
    """From 3 to 200 words, the shorter ones more often."""
    spans = [(random.randrange(len(_PROSE) - 200), round(3 * (200 / 3) ** random.random())) for _ in range(_TEXTS)]
    return [" ".join(_PROSE[start : start + length]) for start, length in spans]


def over_http(url: str, texts: list[str], at_once: int) -> NDArray[np.float32]:
    def embed(start: int) -> list[NDArray[np.float32]]:
        body = {"input": texts[start : start + _PER_REQUEST], "encoding_format": "base64", "truncate_prompt_tokens": -1}
        reply = json.loads(post(f"{url}/v1/embeddings", body))
        return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]]

    with ThreadPoolExecutor(at_once) as clients:
        return np.concatenate(list(clients.map(embed, range(0, len(texts), _PER_REQUEST))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--at-once", type=int, default=1, help="requests in flight")
    arguments, flags = parser.parse_known_args()
    peer, turns = SentenceTransformer(arguments.model, device="cpu"), []
    with serve(arguments.model, flags) as url:
        for _ in range(1 + arguments.rounds):
            texts, started = make_texts(), time.perf_counter()
            ours = over_http(url, texts, arguments.at_once)
            middle = time.perf_counter()
            theirs = peer.encode(texts, batch_size=_PER_REQUEST, normalize_embeddings=True)
            turns.append((_TEXTS / (middle - started), _TEXTS / (time.perf_counter() - middle)))
            assert (ours * theirs).sum(axis=1).min() > 0.9999
    del turns[0]  # a warm-up
    rates = [f"{statistics.median(column):.0f}" for column in zip(*turns, strict=True)]
    print(row(["texts/s", "peer texts/s", "ratio"]))
    print(row([*rates, f"{statistics.median(own / other for own, other in turns):.2f}x"]))


if __name__ == "__main__":
    main()
