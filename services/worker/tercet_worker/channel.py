"""An engine process's blocking end of a socket pair, to the gRPC process or to another rank."""

import select
import socket
from typing import Any

from tercet_worker import ipc

FOREVER = -1


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._unpacker = ipc.Unpacker()

    def send(self, message: object) -> None:
        self.send_packed(ipc.pack(message))

    def send_packed(self, data: bytes) -> None:
        self._socket.sendall(data)

    def receive(self, timeout_s: float) -> list[Any]:
        messages = []
        while self._poll.poll(1000 * timeout_s):
            if not (data := self._socket.recv(1 << 20)):
                raise ConnectionResetError
            messages += self._unpacker.feed(data)
            if messages:
                timeout_s = 0
        return messages
