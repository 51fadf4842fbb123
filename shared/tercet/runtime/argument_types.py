"""Reads the values of flags, with the standard library alone, so that the commands which are clients start at once."""

import argparse
import difflib
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


def is_json_list(text: str) -> bool:
    return bool(re.match(r'\s*\[\s*["\]]', text))


def word_list(value: Any) -> Any:
    """A flag's words, or a variable's between commas. A JSON list may stand for either, or for any one word."""
    if isinstance(value, str):
        return json.loads(value) if is_json_list(value) else [word.strip() for word in value.split(",") if word.strip()]
    if isinstance(value, list):
        return [word for text in value for word in (json.loads(text) if is_json_list(str(text)) else [text])]
    return value


def size(value: Any) -> Any:
    """As in vLLM, `8k` is 8,000 and `8K` is 8,192. Anything else is left as it is."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", value.strip())):
        return int(Decimal(match[1]) * (1000 if match[2].islower() else 1024) ** ("kmgt".index(match[2].lower()) + 1))
    return value


def parse_object(value: Any) -> Any:
    """The text of a JSON flag. What is not text is left as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"""it must be a JSON object, in quotes: '{{"key": 1}}' ({error})""") from None


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is the start of, or nearly spells."""
    known, word = list(known), word.lower()
    longer = [name for name in known if name.startswith(word)]
    near = longer if len(longer) == 1 else difflib.get_close_matches(word, known, n=1, cutoff=0.8)
    return near[0] if near else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message, or nothing."""
    return f"; try {near}" if (near := nearest(word, known)) else ""


def base_url(text: str) -> str:
    """Without a last slash or /v1."""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or parts.query or parts.fragment or "@" in parts.netloc:
        raise argparse.ArgumentTypeError("it must look like http://HOST:PORT or https://HOST/PATH")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"it must be a whole number, {least} or more")
    return int(text)


def count(text: str) -> int:
    return whole(text, 1)


def number(text: str) -> float:
    """JSON has no NaN or infinity."""
    if not math.isfinite(value := float(text)):
        raise argparse.ArgumentTypeError("it must be a finite number")
    return value


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = 0
    if not 0 < value <= 10**9:
        raise argparse.ArgumentTypeError("it must be a number above 0, and at most a billion")
    return value


def json_object(text: str, loads: Callable[[str], Any] = json.loads) -> dict[str, Any]:
    """`loads` should be of the library that will write it again, since they differ in what they allow."""
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it must be a JSON object")
    return value


def _writable(text: str) -> Path:
    """Checked now, rather than after minutes of measuring."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path


def json_file(text: str) -> Path | str:
    return text if text == "-" else _writable(text)


def picture_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise argparse.ArgumentTypeError("its name must end in .svg, .png or .pdf")
    return _writable(text)
