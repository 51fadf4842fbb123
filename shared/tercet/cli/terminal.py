"""Writing to a terminal. Whatever a server sends goes through `escape_controls` or `one_line` first."""

import os
import re
import sys
from typing import TextIO

# The C0 and C1 controls, with which every escape sequence starts, and the marks that reorder a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MAX_LINE = 500
DEFAULT_URL = "http://127.0.0.1:8000"


def escape_controls(text: str) -> str:
    """Spells controls out, but for tabs and newlines. It goes by characters, so a stream may be cut anywhere."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text.replace("\r", ""))


def one_line(value: object) -> str:
    text = escape_controls(" ".join(str(value).split()))
    return text if len(text) <= _MAX_LINE else text[:_MAX_LINE] + "..."


def supports_ansi(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def print_note(text: str, end: str = "\n") -> None:
    """For all that is not the command's result: on standard error, and dim where that is welcome."""
    dim = text and supports_ansi(sys.stderr) and not os.environ.get("NO_COLOR")
    sys.stderr.write(f"\x1b[2m{text}\x1b[0m{end}" if dim else text + end)
    sys.stderr.flush()


def print_error(problem: object) -> None:
    print(f"tercet: {problem}", file=sys.stderr, flush=True)


def shares(weights: dict[str, float]) -> dict[str, str]:
    return {version: f"{100 * weight / sum(weights.values()):.3g}%" for version, weight in weights.items()}
