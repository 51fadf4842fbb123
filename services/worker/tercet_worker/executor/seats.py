"""The wiring between a worker's ranks, made before any of them starts."""

import contextlib
import socket
import tempfile
from collections.abc import Iterator

from tercet_worker.executor.ipc import RankInfo


@contextlib.contextmanager
def wired(size: int) -> Iterator[list[RankInfo]]:
    """One seat for each rank. Their descriptors close on leaving, by when the ranks must have inherited them."""
    if size == 1:
        yield [RankInfo()]
        return
    with contextlib.ExitStack() as stack:
        rendezvous = stack.enter_context(tempfile.TemporaryFile()).fileno()
        pairs = [[stack.enter_context(end).fileno() for end in socket.socketpair()] for _ in range(1, size)]
        leader = RankInfo(0, tuple(near for near, _ in pairs), rendezvous)
        yield [leader, *(RankInfo(rank, (far,), rendezvous) for rank, (_, far) in enumerate(pairs, 1))]


def descriptors(seat: RankInfo) -> list[int]:
    return [] if seat.rendezvous is None else [seat.rendezvous, *seat.links]
