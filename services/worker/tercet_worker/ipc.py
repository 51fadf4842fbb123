"""What passes between a worker's gRPC process and its engine process, over a socket pair that only they hold."""

import pickle
import struct
from pathlib import Path
from typing import Any, NamedTuple

from tercet_worker.engine.messages import Load, Request, Update
from tercet_worker.options import EngineOptions

_LENGTH = struct.Struct("<Q")


class Setup(NamedTuple):
    """The engine's first order."""

    options: EngineOptions
    tokenizer_folder: Path


class Ready(NamedTuple):
    """The engine's first message, unless that is a `StartupError`."""

    context_len: int
    hidden_size: int
    weights_fingerprint: str
    numerics_fingerprint: str


class Budget(NamedTuple):
    max_tokens: int
    opening: str
    closing: str
    closing_token_ids: list[int]


class GuideSpec(NamedTuple):
    """As in `guide.proto`."""

    grammar: str
    eos_token_ids: list[int]
    budget: Budget | None


class Orders(NamedTuple):
    starts: list[tuple[Request, GuideSpec | None]]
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
