"""Opens a container in a process of its own first, to learn whether that is safe.

FFmpeg builds an index as it opens one, from counts that the file states, and has no limit for its memory. A file of a
kilobyte can ask for gigabytes. This module is also that process's program, so it imports nothing of Tercet's.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

import av
import psutil

_LEAST_BYTES, _MOST_BYTES, _BYTES_PER_BYTE = 16 << 20, 256 << 20, 8
"""An index takes about 70 bytes for a packet, and hardly any packet has fewer than 9 in the file."""
_SECONDS, _POLL_S, _TOO_MUCH = 5, 0.002, 3
_AT_ONCE = threading.BoundedSemaphore(2)


def opens_within_limits(content: bytes, options: Mapping[str, str]) -> bool:
    """True too if FFmpeg refuses the file."""
    command = [sys.executable, "-P", __file__, json.dumps({**options, "codec_whitelist": "none"})]
    with _AT_ONCE, subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.communicate(content)
    if process.returncode > 0 and process.returncode != _TOO_MUCH:
        raise subprocess.CalledProcessError(process.returncode, command)
    return process.returncode == 0


def _main() -> None:
    content, own, kept = sys.stdin.buffer.read(), psutil.Process(), list[object]()
    most = own.memory_info().rss + min(_MOST_BYTES, _LEAST_BYTES + _BYTES_PER_BYTE * len(content))
    deadline = time.process_time() + _SECONDS

    def open_it() -> None:
        with contextlib.suppress(Exception):
            kept.append(av.open(io.BytesIO(content), "r", options=json.loads(sys.argv[1]), metadata_errors="ignore"))

    (opening := threading.Thread(target=open_it)).start()
    while True:
        opening.join(_POLL_S)
        is_done = not opening.is_alive()
        if own.memory_info().rss > most or time.process_time() > deadline:
            os._exit(_TOO_MUCH)
        if is_done:
            os._exit(0)


if __name__ == "__main__":
    _main()
