"""Keeps one link for each address that a list of host names resolves to."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar
from urllib.parse import urlsplit

from tercet.runtime.transport.rpc import host_port

_log = logging.getLogger(__name__)
_RESOLVE_S = 2


class Link(Protocol):
    tried: bool  # its first attempt to connect has ended, one way or the other

    async def run(self) -> None:
        """Stay connected until retired."""

    def retire(self) -> None:
        """Take no new request, and let `run` return after the last one."""


_Link = TypeVar("_Link", bound=Link)


class Discovery(Generic[_Link]):
    def __init__(self, names: list[str], connect: Callable[[str, str], _Link]) -> None:
        """`connect` takes an address, and the host that resolved to it."""
        self.links: dict[str, _Link] = {}  # by numeric address
        self._addresses: dict[str, list[str]] = {name: [] for name in names}
        self._unresolved: set[str] = set()
        self._connect, self._looked = connect, False

    @property
    def surveyed(self) -> bool:
        """Whether every address that is known has been tried."""
        return self._looked and all(link.tried for link in self.links.values())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            try:
                while True:
                    await asyncio.gather(*map(self._resolve, self._addresses))
                    self._follow(tasks)
                    await asyncio.sleep(_RESOLVE_S)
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
            self._addresses[name] = sorted({host_port(str(entry[4][0]), int(entry[4][1])) for entry in found})
