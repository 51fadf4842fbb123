"""Runs the services as child processes, restarts those that exit, and leaves none behind."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from tercet.cli import flags
from tercet.runtime import lifecycle
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import ServeSettings

_log = logging.getLogger(__name__)
_EXIT_GRACE_S = 3
_MAX_RESTART_DELAY_S = 30


class FailedStart(StartupError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}; its reason is above.")
        self.what = what


class ChildProcess:
    def __init__(self, command: str, values: dict[str, Any], environment: dict[str, str]) -> None:
        self._command, self.port = command, values["port"]
        self._name = f"{command} of {values['model']}" if "model" in values else command
        supervised = {lifecycle.SUPERVISED: "1" if command == "gateway" else lifecycle.HOLD}
        self._environment = flags.to_environment(values) | supervised | environment
        self._process: asyncio.subprocess.Process | None = None
        self.wait_for_turn: Callable[[], Awaitable[None]] | None = None  # before its first start

    async def run(self, ready: asyncio.Event) -> None:
        """Run the child, again and again once it has been ready. Before that, an exit is a failed start."""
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
                raise FailedStart(f"The {self._name} did not start (exit status {status})")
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


class Supervisor:
    def __init__(self, front: ChildProcess) -> None:
        """`front` takes the requests, so it drains first, while the others go on serving."""
        self.front = front
        self._tasks: dict[ChildProcess, asyncio.Task[None]] = {}
        self._failures = asyncio.Queue[BaseException]()

    async def run(self, settings: ServeSettings, serve: Callable[[], Awaitable[None]]) -> None:
        """Until a signal says to stop, or `serve`, which starts the children, ends."""
        shutdown = lifecycle.Shutdown(settings)
        try:
            await lifecycle.first_of(shutdown.requested.wait(), serve(), _raise_first(self._failures))
            await self._stop_restarting(list(self._tasks))
            if not shutdown.urgent.is_set():
                for child in self._tasks.keys() - {self.front}:
                    child.hold()
                allowed_s = settings.shutdown_delay + settings.shutdown_timeout + _EXIT_GRACE_S
                await shutdown.drain(self.front.stop(signal.SIGTERM), allowed_s)
        finally:
            await self._stop_restarting(list(self._tasks))
            await _stop([self.front])  # first, or it would see the others go and report them lost
            await _stop([child for child in self._tasks if child is not self.front])

    async def start(self, children: Collection[ChildProcess], until_ready: Callable[[], Awaitable[None]]) -> None:
        """Raises `FailedStart` if one exits before that. Either way, they are this one's to stop."""
        ready = asyncio.Event()

        async def run(child: ChildProcess) -> None:
            try:
                await child.run(ready)
            except Exception as error:
                (self._failures if ready.is_set() else failures).put_nowait(error)

        failures = asyncio.Queue[BaseException]()
        self._tasks |= {child: asyncio.create_task(run(child)) for child in children}
        await lifecycle.first_of(until_ready(), _raise_first(failures))
        ready.set()

    async def stop(self, children: Collection[ChildProcess]) -> None:
        """Those that have no requests left."""
        await self._stop_restarting(own := [child for child in children if child in self._tasks])
        await _stop(own)
        for child in own:
            self._tasks.pop(child, None)

    async def _stop_restarting(self, children: list[ChildProcess]) -> None:
        for task in (tasks := [self._tasks[child] for child in children]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _raise_first(failures: asyncio.Queue[BaseException]) -> None:
    raise await failures.get()


async def _stop(children: list[ChildProcess]) -> None:
    stopping = asyncio.gather(*(child.stop(signal.SIGINT) for child in children))
    await lifecycle.first_of(stopping, asyncio.sleep(_EXIT_GRACE_S))
    await asyncio.gather(*(child.kill() for child in children))
