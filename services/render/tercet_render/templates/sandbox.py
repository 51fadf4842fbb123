"""Runs templates in other processes. Jinja's sandbox keeps a template from Python, but only a process can be stopped,
held to a size, and kept from taking the interpreter lock from other requests."""

import contextlib
import json
import signal
import subprocess
import sys
import weakref
from collections import deque
from pathlib import Path
from typing import Any

from tercet.runtime.errors import Unavailable

_BASE_LIMIT_S = 2.0
_LIMIT_S_PER_BYTE = 2 / (1 << 20)
_MAX_IDLE = 8

_Process = subprocess.Popen[bytes]


class TemplateError(Exception):
    """The message is the cause, fit to show to the caller. A template that refuses, or meets a limit, has no `line`."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class TemplateLimitError(TemplateError):
    """The template took too much time or memory, so it is not worth trying again with other input."""


def _start() -> _Process:
    # Its own session, so that Ctrl-C does not end it while requests drain. It exits when its input closes.
    command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox_process.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _stop(process: _Process) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()
    process.wait()


def _stop_all(processes: deque[_Process]) -> None:
    while processes:
        _stop(processes.pop())


class Sandbox:
    """Each caller has a process to itself for the length of a job."""

    def __init__(self) -> None:
        self._idle: deque[_Process] = deque()
        weakref.finalize(self, _stop_all, self._idle)

    def inspect(self, source: str) -> dict[str, Any]:
        return self._run(source, None)  # type: ignore[no-any-return]

    def render(self, source: str, variables: dict[str, Any]) -> str:
        return self._run(source, variables)  # type: ignore[no-any-return]

    def _run(self, source: str, variables: dict[str, Any] | None) -> Any:
        data = json.dumps(variables)
        limit_s = _BASE_LIMIT_S + len(data) * _LIMIT_S_PER_BYTE
        job = f'{{"source": {json.dumps(source)}, "variables": {data}, "limit_s": {limit_s}}}\n'
        process, line = self._take(), b""
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(OSError):
            process.stdin.write(job.encode())
            process.stdin.flush()
            line = process.stdout.readline()
        if not line.endswith(b"\n"):
            _stop(process)
            if process.returncode == -signal.SIGPROF:
                raise TemplateLimitError(f"it ran for more than {limit_s:.0f} seconds")
            if process.returncode in (-signal.SIGKILL, -signal.SIGTERM):  # SIGTERM only while it starts
                raise Unavailable("The process that runs chat templates was stopped.")
            raise TemplateLimitError("it crashed")
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(process)
        else:
            _stop(process)
        if "limit" in (answer := json.loads(line)):
            raise TemplateLimitError(answer["limit"])
        if "error" in answer:
            raise TemplateError(answer["error"], answer.get("line"))
        return answer["result"]

    def _take(self) -> _Process:
        while True:
            try:
                process = self._idle.pop()
            except IndexError:
                return _start()
            if process.poll() is None:
                return process
            _stop(process)
