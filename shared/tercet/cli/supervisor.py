"""Runs the services as child processes, restarts those that exit, and leaves none behind."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from tercet.cli import flags
from tercet.runtime import lifecycle
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import ServeSettings

_log = logging.getLogger(__name__)
_EXIT_GRACE_S = 3
_MAX_RESTART_DELAY_S = 30


class ChildProcess:
    def __init__(self, command: str, values: dict[str, Any], environment: dict[str, str]) -> None:
        self._command, self.port = command, values["port"]
        self._name = f"{command} of {values['model']}" if "model" in values else command
        supervised = {lifecycle.SUPERVISED: "1" if command == "gateway" else lifecycle.HOLD}
        self._environment = flags.to_environment(values) | supervised | environment
        self._process: asyncio.subprocess.Process | None = None
        self.wait_for_turn: Callable[[], Awaitable[None]] | None = None  # before its first start

    async def run(self, ready: asyncio.Event) -> None:
        """Run the child, again and again once the server has been ready. Before that, an exit is a failed start."""
        if self.wait_for_turn:
            await self.wait_for_turn()
        delay_s = 0.0
        while True:
            started = time.monotonic()
            # In a session of its own, a child does not see the terminal's Ctrl-C, and is stopped in its turn.
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tercet", self._command),
                stdin=asyncio.subprocess.PIPE,
                env=self._environment,
                start_new_session=True,
            )
            status = await self._process.wait()
            await self.kill()
            if not ready.is_set():
                raise StartupError(f"The {self._name} did not start (exit status {status}); its reason is above.")
            crash_loop = time.monotonic() - started < _MAX_RESTART_DELAY_S
            delay_s = min(2 * delay_s + 0.5, _MAX_RESTART_DELAY_S) if crash_loop else 0.0
            _log.warning("The %s exited with status %d; starting it again", self._name, status)
            await asyncio.sleep(delay_s)

    def hold(self) -> None:
        """Tell it to go on serving while the gateway drains, even if it gets SIGTERM."""
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(b"\n")

    async def stop(self, signal_number: int) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(signal_number)
            await self._process.wait()

    async def kill(self) -> None:
        """The child and whatever it started."""
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            await self._process.wait()


async def supervise(
    gateway: ChildProcess,
    backends: list[ChildProcess],
    settings: ServeSettings,
    wait_until_ready: Callable[[], Awaitable[None]],
    job: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Until a signal says to stop, the job is done, or a child exits before the server is ready."""
    shutdown, ready = lifecycle.Shutdown(settings), asyncio.Event()

    async def serve() -> None:
        await wait_until_ready()
        ready.set()
        await (job or shutdown.requested.wait)()

    try:
        running = (child.run(ready) for child in (*backends, gateway))
        await lifecycle.first_of(shutdown.requested.wait(), serve(), *running)
        if not shutdown.urgent.is_set():
            for child in backends:
                child.hold()
            allowed_s = settings.shutdown_delay + settings.shutdown_timeout + _EXIT_GRACE_S
            await shutdown.drain(gateway.stop(signal.SIGTERM), allowed_s)
    finally:
        await _stop([gateway])  # first, or it would see the others go and report them lost
        await _stop(backends)


async def _stop(children: list[ChildProcess]) -> None:
    stopping = asyncio.gather(*(child.stop(signal.SIGINT) for child in children))
    await lifecycle.first_of(stopping, asyncio.sleep(_EXIT_GRACE_S))
    await asyncio.gather(*(child.kill() for child in children))
