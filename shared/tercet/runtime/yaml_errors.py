"""Says what is wrong with a YAML file without quoting it, since it may hold keys."""

import contextlib
import re
from collections.abc import Iterator

import yaml


@contextlib.contextmanager
def described(content: bytes) -> Iterator[None]:
    """Around the loading of `content`. A mistake in it becomes a `ValueError`."""
    try:
        yield
    except yaml.reader.ReaderError as error:
        raise ValueError(f"this is not UTF-8 text, at position {error.position} ({error.reason})") from None
    except yaml.MarkedYAMLError as error:
        pasted = "; the file has a no-break space" if "\xa0".encode() in content else ""
        raise ValueError(_syntax(error) + pasted) from None
    except (RecursionError, ValueError, OverflowError):
        raise ValueError("this is not YAML: it is nested too deeply, or an escape is out of range") from None


def _syntax(error: yaml.MarkedYAMLError) -> str:
    """The library quotes what it found. Only punctuation and its own names for tokens are kept."""
    found, begun = (mark.line + 1 if mark else 0 for mark in (error.problem_mark, error.context_mark))
    problem = re.sub(
        r"""(['"])(.*?)\1""",
        lambda quote: quote[0] if re.fullmatch(r"\W|\\t|<[a-z ]+>", quote[2]) else "...",
        str(error.problem).removeprefix("but "),
    )
    within = f", in what begins on line {begun}" if 0 < begun < found else ""
    return f"line {found or begun or 1} is not YAML: {problem}{within}"
