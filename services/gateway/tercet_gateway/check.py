"""`tercet check`: reads a tenants file, a fleet file or a configuration as a service would, and starts nothing."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tercet.cli import main
from tercet.cli.serve.per_model import settings_per_model
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import GatewaySettings, HttpSettings, ServeSettings
from tercet_gateway.admission import controller, tenants_file
from tercet_gateway.admission.keys import format_expiry
from tercet_gateway.fleet import fleet_file

_SERVICES = "serve", "gateway", "render", "worker"
_SOON = timedelta(days=7)
_TENANTS_LABEL = re.compile(rb"""(?i)(?<![\w-])(tenants|keys)['"]?[ \t]*:""")
_WEIGHTS_LABEL = re.compile(rb"""(?i)(?<![\w-])weights['"]?[ \t]*:""")
_ANY_MODEL = "MODEL"


class _Finding(NamedTuple):
    level: str  # ok, warning or error
    text: str


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="tercet check",
        usage=f"tercet check FILE...\n       tercet check {'|'.join(_SERVICES)} [that command's arguments]",
        description="Check tenants files, fleet files and --config files, or a service's whole command line. Nothing "
        "is started or fetched. The exit status is 1 if there is a mistake.",
    )
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="A tenants or fleet file, or a config for `tercet serve`"
    )
    parser.add_argument("--tenants-file", action="append", default=[], metavar="FILE", help="Take it for tenants")
    parser.add_argument("--fleet-file", action="append", default=[], metavar="FILE", help="Take it for a fleet file")
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help="Take it for a config")
    if arguments and arguments[0] in _SERVICES:
        checks = [_command(arguments)]
    else:
        options = parser.parse_intermixed_args(arguments)
        checks = [
            *map(_any_file, options.files),
            *(_tenants(Path(path)) for path in options.tenants_file),
            *(_fleet(Path(path)) for path in options.fleet_file),
            *map(_config, options.config),
        ]
    if not checks:
        parser.error("name a file or a command")
    findings = dict.fromkeys(finding for check in checks for finding in check)
    for level, text in findings:
        print(f"{level}: {text}")
    return int(any(finding.level == "error" for finding in findings))


def _any_file(path: str) -> Iterator[_Finding]:
    """Its kind goes by its text, since it may not be YAML. One that cannot be read is reported as well by any check."""
    with contextlib.suppress(OSError):
        if Path(path).is_file():  # a pipe can be read only once
            text = re.sub(rb"#[^\r\n]*", b"", _read(Path(path)).replace(b"\0", b""))
            if not _TENANTS_LABEL.search(text):
                return _fleet(Path(path)) if _WEIGHTS_LABEL.search(text) else _config(path)
    return _tenants(Path(path))


def _fleet(path: Path) -> Iterator[_Finding]:
    try:
        spec = fleet_file.read(path)
    except ValueError as error:
        yield _Finding("error", f"{error}.")
    else:
        yield _Finding("ok", f"{path} has weights for {_counted(len(spec.weights), 'name')}.")


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(tenants_file.MAX_BYTES + 1)


def _tenants(path: Path, settings: HttpSettings | None = None) -> Iterator[_Finding]:
    try:
        content = _read(path)
    except OSError as error:
        yield _Finding("error", f"Cannot read {path} ({error.strerror}).")
        return
    taken = {tenants_file.digest(key.encode()) for key in settings.api_key} if settings else ()
    entries, errors = tenants_file.parse(content, taken)
    yield from (_Finding("error", f"{path}: {error}.") for own in errors.values() for error in own)
    for name, entry in entries.items():
        if not entry.keys or entry.models == ():
            yield _Finding("warning", f"{path}: tenant {name} has no {'models' if entry.keys else 'keys'}.")
        for position, key in enumerate(entry.keys, 1):
            if key.expires and key.expires < datetime.now(UTC) + _SOON:
                fate = f"{'expired' if key.has_expired else 'expires'} at {format_expiry(key.expires)}"
                yield _Finding("warning", f"{path}: tenant {name}, keys, entry {position}: {key.name} {fate}.")
    if not errors:
        keys = sum(len(entry.keys) for entry in entries.values())
        yield _Finding("ok", f"{path} has {_counted(len(entries), 'tenant')} and {_counted(keys, 'key')}.")


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _config(path: str) -> Iterator[_Finding]:
    """A file may leave the model to the command line."""
    arguments = ["serve", "--config", path]
    with contextlib.suppress(OSError):
        if not re.search(rb"""(?m)(^|[{,])[^\w#\n]*model['"]?\s*:""", _read(Path(path)).replace(b"\0", b"")):
            arguments.insert(1, _ANY_MODEL)
    return _command(arguments, path)


def _command(arguments: list[str], subject: str = "") -> Iterator[_Finding]:
    try:
        command, settings, ignored = main.read(arguments)
    except StartupError as error:
        yield from (_Finding("error", mistake) for mistake in _mistakes(arguments, error))
        return
    if ignored:
        yield _Finding("warning", f"These flags have no effect on `tercet {command}`: {', '.join(ignored)}.")
    mistakes = []
    for check in (partial(main.require_auth, command), _models, _redis):
        try:
            check(settings)
        except StartupError as error:
            mistakes.append(_Finding("error", f"{subject}: {error}" if subject else str(error)))
    yield from mistakes or [_Finding("ok", f"`tercet {command}` takes {subject or 'these settings'}.")]
    if isinstance(settings, HttpSettings) and settings.tenants_file:
        yield from _tenants(settings.tenants_file, settings)
    if isinstance(settings, GatewaySettings) and settings.fleet_file:
        yield from _fleet(settings.fleet_file)


def _models(settings: object) -> None:
    if isinstance(settings, ServeSettings) and settings.model != _ANY_MODEL:
        settings_per_model(settings)


def _redis(settings: object) -> None:
    if isinstance(settings, HttpSettings):
        controller.check_settings(settings)


def _mistakes(arguments: list[str], error: StartupError) -> Iterator[str]:
    """A service stops at a config's first mistake. To find the others, it is read again without that flag."""
    yield str(error)
    skipped = set[int]()
    while (line := _line_of(error)) and line not in skipped:
        skipped.add(line)
        try:
            main.read(arguments, skipped)
        except StartupError as next_error:
            if _line_of(error := next_error) not in (None, *skipped):  # any other may come of the missing flags
                yield str(error)


def _line_of(error: StartupError) -> int | None:
    return int(place[1]) if (place := re.match(r".+?, line (\d+): ", str(error))) else None
