"""Reads labelled examples from a table as a spreadsheet saves it, or from JSON lines."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tercet.runtime.errors import StartupError, quoted

MAX_BYTES, MAX_OPTIONS = 256 << 20, 26
_DELIMITERS, _TITLE_ROWS = ",;\t|", 20
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Example(NamedTuple):
    place: str  # such as "row 7", as its editor numbers it
    state: Any
    label: str


class Columns(NamedTuple):
    text: str
    label: str


class _Unreadable(Exception):
    """The message follows the file's name."""


def read(path: Path, columns: Columns, encoding: str | None, options: Sequence[str]) -> list[Example]:
    """Each label is spelt as its option is, or with no `options`, as the file most often spells it."""
    try:
        text = _read_text(path, encoding)
        found = (_from_lines if re.match(r'\s*(\[\s*)?\{\s*"', text) else _from_table)(text, columns)
        return _with_options([_checked(example, columns) for example in found], options)
    except _Unreadable as error:
        raise StartupError(f"{path}: {error}.") from None


def folded(name: str) -> str:
    """Without what typing and spreadsheets vary: case, width, spaces, a full stop, and a whole number's zeros."""
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", name)


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _Unreadable(f"it cannot be read ({error.strerror})") from None
    if len(content) > MAX_BYTES:
        raise _Unreadable(f"it is larger than {MAX_BYTES >> 20} MiB; split it")
    if content.startswith(_WORKBOOKS):
        raise _Unreadable("it is a workbook; save the sheet as CSV")
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        advice = 'save it as "CSV UTF-8", or give --encoding, such as cp1252'
        raise _Unreadable(f"line {line} is not {error.encoding.upper()}; {advice}") from None
    return io.StringIO(text.removeprefix("\ufeff"), newline=None).read()


def _from_lines(text: str, columns: Columns) -> Iterator[Example]:
    if text.lstrip().startswith("["):
        raise _Unreadable("it is one JSON list; give an object on each line")
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _Unreadable(f"line {number} is not one JSON object ({getattr(error, 'msg', 'too large')})") from None
        if not isinstance(record, dict) or not (places := _find(columns, [*record], f"line {number}")):
            raise _Unreadable(f"line {number} is not an object with {_wanted(columns)}")
        state, label = ([*record.values()][place] for place in places)
        if isinstance(label, list | dict):
            raise _Unreadable(f"line {number} has several labels; give one")
        label = label if isinstance(label, str) else "" if label is None else json.dumps(label)
        yield Example(f"line {number}", state, label)


def _from_table(text: str, columns: Columns) -> Iterator[Example]:
    csv.field_size_limit(MAX_BYTES)
    rows, header, (text_at, label_at) = _after_header(text, columns)
    for number, cells in rows:
        cells += [""] * (len(header) - len(cells))
        if any(cells[len(header) :]):
            raise _Unreadable(f"row {number} has more cells than the header; put quotes around its text")
        if any(cells) and [cell.removeprefix("\ufeff") for cell in cells] != header:  # files may have been joined
            yield Example(f"row {number}", cells[text_at], cells[label_at])


def _after_header(text: str, columns: Columns) -> tuple[Iterator[tuple[int, list[str]]], list[str], Sequence[int]]:
    """The header is the first row that names both columns, which also shows what separates them."""
    for delimiter in _DELIMITERS:
        rows, wanted = _rows(text, delimiter), set(map(folded, columns))
        top = (row for row in itertools.islice(rows, _TITLE_ROWS) if wanted <= set(map(folded, row[1])))
        try:
            number, cells = next(top)
        except (StopIteration, _Unreadable):  # quotes make no sense with the wrong delimiter
            continue
        return rows, cells, _find(columns, cells, f"row {number}")
    if not text.strip():
        raise _Unreadable("it is empty")
    first = quoted(text.strip().partition("\n")[0])
    raise _Unreadable(f"it has no header with {_wanted(columns)}, and starts with {first}")


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for number, cells in enumerate(reader, 1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error:
        advice = "a cell that starts with a quote must end with one, and have those within it doubled"
        raise _Unreadable(f"row {number + 1} has a stray quote; {advice}") from None


def _find(columns: Columns, names: Sequence[str], place: str) -> list[int]:
    """Empty unless both are there."""
    found = [[at for at, name in enumerate(names) if folded(name) == folded(column)] for column in columns]
    for column, places in zip(columns, found, strict=True):
        if len(places) > 1:
            raise _Unreadable(f"{place} has {quoted(column)} twice; rename one")
    return [places[0] for places in found] if all(found) else []


def _wanted(columns: Columns) -> str:
    return f"{quoted(columns.text)} and {quoted(columns.label)} (--text-column and --label-column name others)"


def _checked(example: Example, columns: Columns) -> Example:
    place, state, label = example
    state = state.strip() if isinstance(state, str) else state
    for column, value in zip(columns, (state, label := " ".join(label.split())), strict=True):
        if value in (None, ""):
            raise _Unreadable(f"{place} has nothing under {quoted(column)}; fill it in, or remove it")
    return Example(place, state, label)


def _with_options(examples: list[Example], options: Sequence[str]) -> list[Example]:
    if not examples:
        raise _Unreadable("it has no examples")
    counts = Counter(example.label for example in examples)
    least_first = sorted(counts, key=lambda label: (counts[label], -len(label), label))
    spellings, seen = {folded(name): name for name in options or least_first}, set()
    for place, _, label in examples:
        if (key := folded(label)) not in spellings:
            raise _Unreadable(f"{place} has the label {quoted(label)}, which no --option names")
        seen.add(key)
        if len(seen) > MAX_OPTIONS:
            raise _Unreadable(f"{place} has a label too many, {quoted(label)}; a question has at most {MAX_OPTIONS}")
    if len(spellings) < 2:
        raise _Unreadable(f"its only label is {quoted(examples[0].label)}; name each possible answer with --option")
    return [example._replace(label=spellings[folded(example.label)]) for example in examples]
