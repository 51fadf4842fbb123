"""What passes between a worker's gRPC process and its engine process, over a socket pair that only they hold."""

import pickle
import struct
from typing import Any, NamedTuple

from tercet_worker.engine.messages import Load, Request, Update

_LENGTH = struct.Struct("<Q")


class Ready(NamedTuple):
    """The engine's first message, unless that is a `StartupError`."""

    context_len: int
    weights_fingerprint: str
    numerics_fingerprint: str


class Orders(NamedTuple):
    starts: list[Request]
    aborts: list[int]


class Step(NamedTuple):
    updates: list[Update]
    load: Load


def pack(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that these bytes complete."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
