"""Keeps the cpu kernels' machine code between starts, in a folder that unlike machines may share.

Numba's own cache will not do. It has no checksum, it writes into the package when its folder is read-only, and two
processors that write at once can leave its index pointing at each other's code. Here each build is one file, named for
all that decides its content and replaced in one step. gzip's checksum shows any damage.
"""

import functools
import gzip
import hashlib
import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import llvmlite
import numba

from tercet.model.checkpoint import write_atomically
from tercet.runtime.resources import cache_folder

_log = logging.getLogger(__name__)
_Loaded = TypeVar("_Loaded")
_IMPORT = re.compile(r"\n(?:from (tercet_worker\S*) import (\([^)]*|.*)|import (tercet_worker\S*))")
_unwritable: set[Path] = set()  # folders that have had their warning


def sources_of(*modules: str) -> set[Path]:
    """The files of these modules, and of all the worker's modules that they import, however indirectly."""
    found, waiting = set(), list(modules)
    while waiting:
        if (module := waiting.pop()) not in found:
            found.add(module)
            waiting += _imports_of(module)
    return set(map(_file_of, found))


def _file_of(module: str) -> Path:
    return Path(inspect.getfile(sys.modules[module]))


@functools.cache
def _imports_of(module: str) -> list[str]:
    """A search of the text, since parsing it would add a tenth of a second to every start."""
    names = []
    for package, members, plain in _IMPORT.findall(_file_of(module).read_text("utf-8")):
        names += [plain, package, *(f"{package}.{member}" for member in re.findall(r"\w+", members))]
    return [name for name in names if name in sys.modules]


def path_for(name: str, sources: Iterable[Path], key: object) -> Path:
    """The file for a build. The `repr` of `key` holds all else that decides its content, the processor included."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")}
    root = settings.pop("NUMBA_CACHE_DIR", None) or cache_folder()
    versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, sys.abiflags
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(sources)]
    parts = digests, sorted(settings.items()), versions, key
    return Path(os.path.expanduser(root), f"{name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.nbc")


def read_or_build(path: Path, what: str, build: Callable[[], bytes], load: Callable[[bytes], _Loaded]) -> _Loaded:
    try:
        return load(_read(path))
    except Exception as error:  # damaged bytes can raise anything
        problems = [f"could not be read ({error})"] if os.path.exists(path) else []
    _log.info("Compiling %s; later starts reuse the code", what)
    code = build()
    try:
        write_atomically(path, gzip.compress(code))
    except OSError as failure:
        if path.parent not in _unwritable:
            problems.append(f"cannot be written ({failure.strerror}), so every start will compile; set NUMBA_CACHE_DIR")
        _unwritable.add(path.parent)
    if problems:
        _log.warning("Compiled the kernels, as their cache %s %s", path, ", and ".join(problems))
    return load(code)


def _read(path: Path) -> bytes:
    if not (code := gzip.decompress(path.read_bytes())):  # gzip takes an empty file for a sound one
        raise ValueError("it is empty")
    return code
