"""The engine's own process, so that it never waits for gRPC's GIL. It ends when its socket closes."""

import contextlib
import gc
import select
import signal
import socket
import sys
from concurrent.futures import Future
from typing import Any

from tercet import logs
from tercet.errors import StartupError
from tercet_worker import ipc
from tercet_worker.engine.messages import GuideError, Request
from tercet_worker.guides import GuideMaker

_COMPILING_POLL_S = 0.001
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
    [(options, tokenizer_folder)] = channel.receive(timeout_s=-1)
    from tercet_worker.loader import load  # imports torch, which takes long enough for a signal to arrive

    try:
        engine, *fingerprints = load(options)
        guides = GuideMaker(tokenizer_folder, engine.model.vocab_size)
    except StartupError as error:
        channel.send(error)
        return
    engine.warm_up()
    gc.collect()
    gc.freeze()  # torch's and Numba's millions of objects would make each full collection stall a step
    channel.send(ipc.Ready(engine.scheduler.config.context_len, engine.model.hidden_size, *fingerprints))

    compiling: dict[int, Future[Request]] = {}
    while True:
        wait_s = 0 if not engine.idle else _COMPILING_POLL_S if compiling else _IDLE_REPORT_S
        for starts, aborts in channel.receive(wait_s):
            for request, guide in starts:
                if guide:
                    compiling[request.id] = guides.attach(request, guide)
                else:
                    engine.add(request)
            for request_id in aborts:
                engine.abort(request_id)
                if abandoned := compiling.pop(request_id, None):
                    abandoned.cancel()
        for request_id in [request_id for request_id, future in compiling.items() if future.done()]:
            if failure := (future := compiling.pop(request_id)).exception():
                engine.refuse(request_id, str(failure) if isinstance(failure, GuideError) else "the grammar failed")
            else:
                engine.add(future.result())
        channel.send(ipc.Step(engine.step(), engine.scheduler.load))


if __name__ == "__main__":
    # A terminal signals the whole process group, and when to stop is for the gRPC process to decide.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logs.configure("worker", sys.argv[2])
    with contextlib.suppress(ConnectionError):
        _serve(_Channel(int(sys.argv[1])))
