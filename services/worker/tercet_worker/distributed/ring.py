"""What passes from each stage of a pipeline to the next, and from the last to the first: JSON and bare tensors.

A rank talks to those that hold the same part of the other stages' layers. Each sleeps until it is sent something.
"""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from tercet.runtime.errors import StartupError

_ALIGNMENT = 16  # in bytes, of each tensor in a message
_REPORT_DELAY_S = 2


class Ring:
    def __init__(self, num_stages: int, device: torch.device, timeout: timedelta) -> None:
        """Every rank of the default group must make its own at the same time."""
        rank, width = distributed.get_rank(), distributed.get_world_size() // num_stages
        rings = [[*range(first, width * num_stages, width)] for first in range(width)]
        self._host, _ = distributed.new_subgroups_by_enumeration(rings, timeout, "gloo")
        self._ranks, self._stage, self._device = rings[rank % width], rank // width, device
        self._next, self._previous = (self._ranks[(self._stage + step) % num_stages] for step in (1, -1))

    def gather(self, value: Any) -> list[Any]:
        """Every stage's `value`, in order, as JSON gives it back."""
        values = []
        for stage, rank in enumerate(self._ranks):
            text = _to_json(value if stage == self._stage else None)
            with _connected():
                distributed.broadcast(size := torch.tensor(len(text)), rank, self._host)
                distributed.broadcast(text := text if stage == self._stage else _bytes(int(size)), rank, self._host)
            values.append(_from_json(text))
        return values

    def send(self, kind: str, values: Mapping[str, Any]) -> None:
        """Those that are tensors must be on one device. The host does not wait for them."""
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        layout = [(name, str(one.dtype).removeprefix("torch."), one.shape) for name, one in tensors.items()]
        on_host = all(one.is_cpu for one in tensors.values())
        text = _to_json((kind, {name: values[name] for name in values.keys() - tensors.keys()}, layout, on_host))
        self.send_tensor(torch.tensor(len(text)))
        self.send_tensor(text)
        if tensors:
            body, parts = self._allocate(layout, on_host)
            for name, part in parts.items():
                part.copy_(tensors[name])
            self.send_tensor(body)

    def receive(self) -> tuple[str, dict[str, Any]]:
        size = self.receive_tensor(torch.tensor(0))
        kind, values, layout, on_host = _from_json(self.receive_tensor(_bytes(int(size))))
        if layout:
            body, parts = self._allocate(layout, on_host)
            self.receive_tensor(body)
            values |= parts
        return kind, values

    def send_tensor(self, tensor: Tensor) -> None:
        """To a stage that knows its shape."""
        with _connected():
            distributed.send(tensor.contiguous(), self._next, self._host if tensor.is_cpu else None)

    def receive_tensor(self, out: Tensor) -> Tensor:
        with _connected():
            distributed.recv(out, self._previous, self._host if out.is_cpu else None)
        return out

    def _allocate(self, layout: list[tuple[str, str, Any]], on_host: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """One buffer, and the tensors that lie in it."""
        sizes = [math.prod(shape) * getattr(torch, dtype).itemsize for _, dtype, shape in layout]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        body = _bytes(sum(padded), None if on_host else self._device)
        return body, {
            name: part[:size].view(getattr(torch, dtype)).view(shape)
            for (name, dtype, shape), size, part in zip(layout, sizes, body.split(padded), strict=True)
        }


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    """The cause is nearly always in another rank, which gets time to report it first."""
    try:
        yield
    except RuntimeError as error:
        time.sleep(_REPORT_DELAY_S)
        raise StartupError(f"The next or the previous stage cannot be reached ({str(error)[:200]}).") from None


def _bytes(size: int, device: torch.device | None = None) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _to_json(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _from_json(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())
