"""The two ends of a socket pair. They carry pickles, framed as by `multiprocessing.connection`."""

import asyncio
import os
import pickle
import select
import struct
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

FOREVER = -1
_LENGTH, _LONG_LENGTH = struct.Struct("!i"), struct.Struct("!iQ")  # from 2 GiB on, -1 and then the length


class Channel:
    """An engine process's blocking end, to the gRPC process or to another rank."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, True)
        self._connection, self._sending = Connection(descriptor), threading.Lock()
        self._poll = select.poll()  # `Connection.poll` would build a selector at every step
        self._poll.register(descriptor, select.POLLIN)

    def send(self, message: object) -> None:
        self.send_packed(pack(message))

    def send_packed(self, data: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self, timeout_s: float) -> list[Any]:
        """All that has arrived, after waiting so long for the first. Raises `EOFError` once the other end has gone."""
        messages = []
        while self._poll.poll(1000 * timeout_s):
            messages.append(pickle.loads(self._connection.recv_bytes()))
            timeout_s = 0
        return messages


class ChannelProtocol(asyncio.Protocol):
    """The gRPC process's end, for an event loop. It delivers the rank's messages, and then None."""

    def __init__(self, deliver: Callable[[object], None]) -> None:
        self._deliver, self._buffer = deliver, bytearray()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            header = _LONG_LENGTH if buffer[0] == 0xFF else _LENGTH
            if len(buffer) < header.size or len(buffer) < (end := header.size + header.unpack_from(buffer)[-1]):
                return
            message = pickle.loads(buffer[header.size : end])
            del buffer[:end]
            self._deliver(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deliver(None)


def frame(message: object) -> bytes:
    size = len(packed := pack(message))
    return (_LENGTH.pack(size) if size < 2**31 else _LONG_LENGTH.pack(-1, size)) + packed


def pack(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
