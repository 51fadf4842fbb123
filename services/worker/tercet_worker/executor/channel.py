"""An engine process's blocking end of a socket pair, to the gRPC process or to another rank."""

import os
import pickle
import select
from multiprocessing.connection import Connection
from typing import Any

from tercet_worker.executor import ipc

FOREVER = -1


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, True)
        self._connection = Connection(descriptor)
        self._poll = select.poll()  # `Connection.poll` would build a selector at every step
        self._poll.register(descriptor, select.POLLIN)

    def send(self, message: object) -> None:
        self.send_packed(ipc.pack(message))

    def send_packed(self, data: bytes) -> None:
        self._connection.send_bytes(data)

    def receive(self, timeout_s: float) -> list[Any]:
        """All that has arrived, after waiting so long for the first. Raises `EOFError` once the other end has gone."""
        messages = []
        while self._poll.poll(1000 * timeout_s):
            messages.append(pickle.loads(self._connection.recv_bytes()))
            timeout_s = 0
        return messages
