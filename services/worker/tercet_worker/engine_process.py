"""The engine's own process, so that it never waits for gRPC's GIL. It ends when its socket closes."""

import contextlib
import gc
import select
import signal
import socket
import sys
from typing import Any

from tercet import logs
from tercet.errors import StartupError
from tercet_worker import ipc

_IDLE_REPORT_S = 0.5
"""An idle engine speaks this often, so that silence always means that it is stuck."""


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._unpacker = ipc.Unpacker()

    def send(self, message: object) -> None:
        self._socket.sendall(ipc.pack(message))

    def receive(self, timeout_s: float) -> list[Any]:
        messages = []
        while self._poll.poll(1000 * timeout_s):
            if not (data := self._socket.recv(1 << 20)):
                raise ConnectionResetError
            messages += self._unpacker.feed(data)
            if messages:
                timeout_s = 0
        return messages


def _serve(channel: _Channel) -> None:
    [options] = channel.receive(timeout_s=-1)
    from tercet_worker.loader import load  # imports torch, which takes long enough for a signal to arrive

    try:
        engine, *fingerprints = load(options)
    except StartupError as error:
        channel.send(error)
        return
    engine.warm_up()
    gc.collect()
    gc.freeze()  # torch's and Numba's millions of objects would make each full collection stall a step
    channel.send(ipc.Ready(engine.scheduler.config.context_len, *fingerprints))

    while True:
        for starts, aborts in channel.receive(_IDLE_REPORT_S if engine.idle else 0):
            for request in starts:
                engine.add(request)
            for request_id in aborts:
                engine.abort(request_id)
        channel.send(ipc.Step(engine.step(), engine.scheduler.load))


if __name__ == "__main__":
    # A terminal signals the whole process group, and when to stop is for the gRPC process to decide.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logs.configure("worker", sys.argv[2])
    with contextlib.suppress(ConnectionError):
        _serve(_Channel(int(sys.argv[1])))
