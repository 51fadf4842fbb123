"""A link to a service, and one of them for each address that a list of host names resolves to."""

import asyncio
import contextlib
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Generic, TypeVar
from urllib.parse import urlsplit

import grpc

from tercet.runtime.lifecycle import first_of, host_port
from tercet.v1 import PROTOCOL_REVISION
from tercet.v1.model_pb2 import ModelCard

_log = logging.getLogger(__name__)
_RESOLVE_S = 2


class Link(ABC):
    def __init__(self, service: str, address: str, channel: grpc.aio.Channel) -> None:
        self.address, self.channel = address, channel
        self.tried = False  # its first attempt to connect has ended, one way or the other
        self._service, self._retired = service, False
        self._last_reason: str | None = None

    @abstractmethod
    async def run(self) -> None:
        """Stay connected until retired."""

    def retire(self) -> None:
        """Take no new request, and let `run` return after the last one."""
        self._retired = True

    def _is_compatible(self, card: ModelCard) -> bool:
        """A service of another revision would ignore part of what it is sent, or the reverse."""
        if (theirs := card.protocol_revision) != PROTOCOL_REVISION:
            older = self._service if theirs < PROTOCOL_REVISION else "gateway"
            self._log_unusable(
                f"it has protocol revision {theirs}, and this gateway {PROTOCOL_REVISION}; upgrade the {older}"
            )
        return theirs == PROTOCOL_REVISION

    def _log_unusable(self, reason: str | None) -> None:
        """A link tries again many times a second, so a reason is logged only when it is new."""
        if reason and reason != self._last_reason:
            _log.error("Cannot use %s %s: %s", self._service, self.address, reason)
        self._last_reason = reason


class InFlightCalls:
    """The calls in progress on one service. A frozen service never fails them, so they are ended from outside."""

    def __init__(self) -> None:
        self._timeouts: set[asyncio.Timeout] = set()

    def __len__(self) -> int:
        return len(self._timeouts)

    @contextlib.asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` if it is cut short."""
        async with asyncio.timeout(None) as timeout:
            self._timeouts.add(timeout)
            try:
                yield
            finally:
                self._timeouts.discard(timeout)

    def cut_short(self) -> None:
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)


_Link = TypeVar("_Link", bound=Link)


class Discovery(Generic[_Link]):
    def __init__(self, connect: Callable[[str, str], _Link]) -> None:
        """`connect` takes an address, and the host that resolved to it."""
        self.links: dict[str, _Link] = {}  # by numeric address
        self._addresses: dict[str, list[str]] = {}
        self._unresolved: set[str] = set()
        self._connect, self._looked = connect, False
        self._changed = asyncio.Event()

    def set_names(self, names: Iterable[str]) -> None:
        if (addresses := {name: self._addresses.get(name, []) for name in names}) != self._addresses:
            self._addresses = addresses
            self._changed.set()

    @property
    def probed(self) -> bool:
        """Whether every address that is known has been tried."""
        return self._looked and all(link.tried for link in self.links.values())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            try:
                while True:
                    self._changed.clear()
                    await asyncio.gather(*map(self._resolve, self._addresses))
                    self._follow(tasks)
                    await first_of(self._changed.wait(), asyncio.sleep(_RESOLVE_S))
            finally:
                for link in self.links.values():
                    link.retire()  # gRPC can swallow a task's cancellation, and the link would then try for ever

    def _follow(self, tasks: asyncio.TaskGroup) -> None:
        current = {address: name for name, addresses in self._addresses.items() for address in addresses}
        for address in self.links.keys() - current:
            self.links.pop(address).retire()
        for address, name in current.items():
            if address not in self.links:
                self.links[address] = self._connect(address, urlsplit(f"//{name}").hostname or "")
                tasks.create_task(self.links[address].run())
        self._looked = True

    async def _resolve(self, name: str) -> None:
        """While a name does not resolve, its last addresses stand: an outage of DNS is not one of the fleet."""
        parts = urlsplit(f"//{name}")
        try:
            found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if name not in self._unresolved:
                _log.warning("Cannot resolve %s, and will keep trying: %s", name, error)
            self._unresolved.add(name)
        else:
            self._unresolved.discard(name)
            if name in self._addresses:  # it may have been taken out meanwhile
                self._addresses[name] = sorted({host_port(str(entry[4][0]), int(entry[4][1])) for entry in found})
