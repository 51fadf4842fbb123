"""Keeps clients asking while a test changes the fleet."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import eventually


@contextlib.contextmanager
def under_load(*asks):
    """Gives each one's answers, in order. A failed request fails the test."""
    done, answers = threading.Event(), [[] for _ in asks]

    def load(ask, own):
        while not done.wait(0.005):
            own.append(ask())
        own.append(ask())

    with ThreadPoolExecutor(len(asks)) as pool:
        loads = [pool.submit(load, *pair) for pair in zip(asks, answers, strict=True)]
        try:
            eventually(lambda: all(answers) or any(one.done() for one in loads))
            yield answers
        finally:
            done.set()
    for one in loads:
        one.result()
