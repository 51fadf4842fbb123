"""Reads the YAML files that operators write. A mistake is described without quoting the file, which may hold keys."""

import contextlib
import re
from collections.abc import Hashable, Iterator
from typing import Any

import yaml

REPEATED, _TAGGED = object(), object()


class _TextLoader(yaml.BaseLoader):
    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        return node.value if node.tag == self.DEFAULT_SCALAR_TAG else _TAGGED

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        entries: dict[Hashable, Any] = {}
        for label, value in self.construct_pairs(node, deep):
            name = label if isinstance(label, str) else ""
            entries[name] = REPEATED if name in entries else value
        return entries


def load_as_text(content: bytes, max_bytes: int) -> Any:
    """Every scalar stays text, so that `0123` is no number. PyYAML would pass over a tag or a repeated name; each
    leaves a marker here, which only the part of the file that holds it fails on."""
    if len(content) > max_bytes:
        raise ValueError(f"the file is larger than {max_bytes >> 20} MiB")
    with described(content):
        return yaml.load(content, _TextLoader)


def field_name(spelling: str) -> str:
    return spelling.lower().replace("-", "_")


def by_field(raw: dict[str, Any]) -> dict[str, Any]:
    """Two spellings of one field count as a repeat."""
    fields: dict[str, Any] = {}
    for spelling, value in raw.items():
        name = field_name(spelling)
        fields[name] = REPEATED if name in fields else value
    return fields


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
