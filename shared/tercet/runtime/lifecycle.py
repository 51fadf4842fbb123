"""How a service takes its port, and how it stops: SIGTERM lets its requests finish, and SIGINT does not wait."""

import asyncio
import contextlib
import errno
import faulthandler
import gc
import ipaddress
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, Any

from tercet.runtime.errors import StartupError

if TYPE_CHECKING:
    from tercet.runtime.settings import ServiceSettings

SUPERVISED = "_TERCET_SUPERVISED"
"""Set for the children of `tercet serve`. Their standard input is a pipe that closes when the supervisor dies.
The value is `HOLD` for those that must outlast the gateway's drain; a byte on the pipe says that it has begun."""
HOLD = "hold"
SUPERVISOR_PORT = "_TERCET_SUPERVISOR_PORT"
"""Set for the gateway of a `tercet serve` whose models can change. It asks there which services are running."""
_HOLD_NOTICE_S = 2
_EXIT_S = 15
"""For all that follows the drain: closing connections, and sending the last spans."""
_held = threading.Event()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What imports make lives for ever, so the collector need not look at it, now or later. That speeds up a start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def free_port() -> int:
    """On loopback."""
    with listen("127.0.0.1", 0) as free:
        return int(free.getsockname()[1])


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, port_flag: str = "--port", host_flag: str = "--host") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:  # the second, on a machine without IPv6
        number = getattr(error, "errno", errno.EAFNOSUPPORT)
        reason = os.strerror(number) if number and number > 0 else "unknown host"
        advice = f"choose another {host_flag} or {port_flag}"
        raise StartupError(f"Cannot listen on {host} port {port} ({reason}); {advice}.") from None


def is_loopback(host: str) -> bool:
    """Whether a service that listens there is out of the network's reach."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def exit_within(drain_s: float) -> None:
    """End the process if it is still there a little after this, whatever it hangs in, and show where that is."""
    limit_s = min(drain_s, 10**8) + _EXIT_S
    if sys.__stderr__:
        faulthandler.dump_traceback_later(limit_s, exit=True, file=sys.__stderr__)  # its thread needs no GIL
    signal.alarm(int(limit_s) + 2)  # for libraries' exit handlers, which run after that thread has gone


class Shutdown:
    def __init__(self, settings: "ServiceSettings") -> None:
        self.requested = asyncio.Event()
        self.urgent = asyncio.Event()
        self._drain_s = settings.shutdown_timeout + getattr(settings, "shutdown_delay", 0)
        loop = asyncio.get_running_loop()
        if os.environ.get(SUPERVISED) == HOLD:
            # systemd signals every process at once. Then `tercet serve` has had it too, and is about to say so.
            loop.add_signal_handler(signal.SIGTERM, loop.call_later, _HOLD_NOTICE_S, self.begin)
        else:
            loop.add_signal_handler(signal.SIGTERM, self.begin)
        loop.add_signal_handler(signal.SIGINT, self.stop_now)

    def begin(self) -> None:
        if not (self.requested.is_set() or _held.is_set()):
            self.requested.set()
            exit_within(self._drain_s)

    def stop_now(self) -> None:
        if not self.urgent.is_set():
            self.requested.set()
            self.urgent.set()
            exit_within(0)

    async def drain(self, finished: Awaitable[Any], timeout_s: float) -> None:
        """Wait for `finished`, but neither past the timeout nor past a SIGINT."""
        await first_of(finished, self.urgent.wait(), asyncio.sleep(timeout_s))


async def first_of(*awaitables: Awaitable[Any]) -> None:
    """Wait until one ends, cancel the others, and raise what any of them raised."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


def follow_supervisor() -> None:
    """Stop when `tercet serve` is gone, even if it was killed with no chance to say so; or when a container must."""
    if os.getpid() == 1:  # which ignores signals that it has no handler for, and `Shutdown` comes after any download
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))

    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 1):
                _held.set()
        exit_within(0)
        os.kill(os.getpid(), signal.SIGINT)

    if os.environ.get(SUPERVISED):
        threading.Thread(target=watch, daemon=True).start()
