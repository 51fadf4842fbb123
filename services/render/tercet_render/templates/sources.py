"""Reads chat templates from wherever they are kept, and remembers the place, so that a mistake can be found."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet.model.checkpoint import locate_errors, read_optional_json
from tercet.runtime.errors import StartupError

DEFAULT_FILE, NAMED_FOLDER = "chat_template.jinja", "additional_chat_templates"
_KEY, _BOM = "chat_template", "\ufeff"
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_WRAPPINGS = {
    "the template is in a Markdown fence": re.compile(
        r"\A\s*(```|~~~)|^(```|~~~) *(jinja2?|j2|django)\s*$", re.I | re.M
    ),
    "this is a web page, and not the raw file": re.compile(r"\A\s*<(!doctype html|html)[\s>]", re.I),
    "this is a Git LFS pointer, and not the file": re.compile(r"\Aversion https://git-lfs"),
    "this is rich text, and not plain text": re.compile(r"\A\{\\rtf"),
    "the template is still written as JSON": re.compile(rf'\A\s*(\{{\s*)?"{_KEY}"\s*:|\A\s*".*\{{[{{%].*",?\s*\Z'),
}


@dataclass(frozen=True)
class TemplateSource:
    """A template's text. Its line ends may be of any kind, since Jinja makes them all alike."""

    text: str
    origin: Path  # its file, or the name of the flag or field that held it
    key: str = ""  # where it is in a JSON file, whose own lines are not the template's

    def location(self, line: int | None, *, for_caller: bool = False) -> str:
        """A caller is not shown the server's paths."""
        origin = self.origin.name if for_caller else str(self.origin)
        within = " of ".join(filter(None, [f"line {line}" if line else "", self.key]))
        return f"{origin}, {within}" if within else origin


def template_from_text(text: str, origin: str | Path, key: str = "") -> TemplateSource:
    """A template that came as a string. It may have been pasted from a file, with that file's byte-order mark."""
    return TemplateSource(text.removeprefix(_BOM), Path(origin), key)


def templates_from_flag(value: str) -> dict[str, TemplateSource]:
    """`--chat-template` is a file, or else the template itself. A file may be JSON, as a model's own may."""
    if "{{" in value or "{%" in value:
        return {"default": template_from_text(value, "--chat-template")}
    if not os.path.exists(expanded := os.path.expanduser(value)):
        raise StartupError(f"--chat-template is neither Jinja, a file nor one of the model's templates: {value}.")
    source = _from_file(path := Path(expanded))
    if path.suffix.lower() != ".json" and not _JSON_OBJECT.match(source.text):
        return {"default": source}
    if "default" not in (sources := _from_json(path)):
        raise StartupError(f"{path} is JSON with no default template under {_KEY}; give --chat-template another file.")
    return sources


def detect_wrapping(source: TemplateSource) -> str | None:
    """What came along when the template was copied or downloaded, and would be part of every prompt."""
    return next((problem for problem, pattern in _WRAPPINGS.items() if pattern.search(source.text)), None)


def templates_from_folder(folder: Path) -> dict[str, TemplateSource]:
    """By name. As in transformers, files of their own take the place of all those in `tokenizer_config.json`."""
    paths = {path.stem: path for path in sorted((folder / NAMED_FOLDER).glob("*.jinja"))}
    if (folder / DEFAULT_FILE).exists():
        paths = {"default": folder / DEFAULT_FILE} | paths
    elif legacy := _from_json(folder / "chat_template.json"):  # where older multimodal checkpoints keep theirs
        return legacy
    return {name: _from_file(path) for name, path in paths.items()} or _from_json(folder / "tokenizer_config.json")


def _from_file(path: Path) -> TemplateSource:
    with locate_errors(path):
        return TemplateSource(path.read_text(encoding="utf-8-sig"), path)


def _from_json(path: Path) -> dict[str, TemplateSource]:
    saved: Any = read_optional_json(path).get(_KEY)
    if not saved:
        return {}
    if isinstance(saved, str):
        return {"default": template_from_text(saved, path, _KEY)}
    try:
        named = saved if isinstance(saved, dict) else {entry["name"]: entry["template"] for entry in saved}
        return {name: template_from_text(text, path, f"{_KEY} {name!r}") for name, text in named.items()}
    except (KeyError, TypeError, AttributeError):
        raise StartupError(f"{path}: {_KEY} must be a string, or a list of names with their templates.") from None
