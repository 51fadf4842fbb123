"""Starts and stops an `LLM`'s own server, and passes on its log."""

import codecs
import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import threading
from typing import IO, Any, cast

from tercet.offline.inputs import to_json
from tercet.offline.params import Json

_STOP_S = 20
_LOG_TAIL_CHARS = 4000


class Server:
    def __init__(self, keywords: Json) -> None:
        """Returns once the model is ready."""
        line = json.dumps({name: _plain(name, value) for name, value in keywords.items() if value is not None})
        self._owner, self._closed, self._log_tail = os.getpid(), False, ""
        # In a session of its own, it does not see the terminal's Ctrl-C. Nothing is forked, and no script run again.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tercet.offline.host", str(self._owner)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._stdin, stdout = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self._log_reader = threading.Thread(target=self._pass_on_log, name="tercet-log", daemon=True)
        self._log_reader.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                self._stdin.write(line.encode() + b"\n")
                self._stdin.flush()
            with stdout:
                answer = json.loads(stdout.readline() or "{}")
        except BaseException:
            self.close()
            raise
        if "url" not in answer:
            self._stop(None)
            raise self._failure(answer.get("error"))
        self.url: str = answer["url"]
        self.api_key: str = answer["api_key"]
        self.settings: Json = answer["settings"]

    def check(self) -> None:
        """Raises if no request could be answered any more."""
        if self._closed:
            raise RuntimeError("This LLM is closed.")
        if not self._is_running():
            raise RuntimeError(f"This LLM's server has stopped; make a new LLM.\n{self._log_tail}".strip())

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self._owner:  # a forked child leaves it to its parent
            self._stop(signal.SIGINT)

    def _stop(self, signal_number: int | None) -> None:
        if signal_number:
            self._process.send_signal(signal_number)
        try:
            self._process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self._process.kill()  # its services follow it
            self._process.wait()
        with contextlib.suppress(OSError):
            self._stdin.close()
        if threading.current_thread() is not self._log_reader:  # the collector may run in any thread
            self._log_reader.join(_STOP_S)

    def _is_running(self) -> bool:
        if os.getpid() == self._owner:
            return self._process.poll() is None
        with contextlib.suppress(OSError):
            os.kill(self._process.pid, 0)
            return True
        return False

    def _pass_on_log(self) -> None:
        """To `sys.stderr`, which is what a notebook shows. It ends when the last service has."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with cast(IO[bytes], self._process.stderr) as log:
            while data := os.read(log.fileno(), 1 << 16):
                text = decoder.decode(data)
                self._log_tail = (self._log_tail + text)[-_LOG_TAIL_CHARS:]
                with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed, or None
                    sys.stderr.write(text)
                    sys.stderr.flush()

    def _failure(self, error: str | None) -> Exception:
        """A service that refuses to start says why in its last line, and one that crashes leaves a traceback."""
        if error and "its reason is above" in error:
            error = next(iter(re.findall(r"^tercet: (.*)", self._log_tail, re.MULTILINE)), None)
        if error:
            return ValueError(re.sub(r"(?<![\w-])--([a-z][\w-]*)", lambda flag: flag[1].replace("-", "_"), error))
        return RuntimeError(f"The model did not start. The end of its log:\n{self._log_tail}".strip())


def _plain(name: str, value: Any) -> Any:
    def convert(item: Any) -> Any:
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return {key: member for key, member in vars(item).items() if member is not None}
        return str(item).removeprefix("torch.") if type(item).__name__ == "dtype" else to_json(item)

    try:
        return json.loads(json.dumps(value, default=convert))
    except TypeError:
        raise TypeError(f"{name} must be plain data, such as a dict, since the model is in another process.") from None
