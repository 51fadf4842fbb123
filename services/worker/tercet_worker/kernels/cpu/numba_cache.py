"""Keeps the cpu kernels' machine code between starts, in a folder that unlike machines may share.

Numba's own cache will not do. It has no checksum, it writes into the package when its folder is read-only, and two
processors that write at once can leave its index pointing at each other's code. Here each build is one file, named for
all that decides its content and replaced in one step. gzip's checksum shows any damage.
"""

import gzip
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult

from tercet.model.checkpoint import write_atomically

_log = logging.getLogger(__name__)
_Loaded = TypeVar("_Loaded")


def load_or_compile(dispatcher: Any, signature: Any, sources: Iterable[Path], target: str) -> Callable[..., Any]:
    """The entry point of a function under `njit`. `sources` are all the files whose code it includes."""
    context = dispatcher.targetctx
    context.refresh()
    path = path_for(f"kernels-{target}", sources, context.codegen().magic_tuple())  # the system, model and features

    def build() -> bytes:
        dispatcher.compile(signature)
        return bytes(serialize.dumps(dispatcher.overloads[signature.args]._reduce()))

    def load(stored: bytes) -> None:
        if not dispatcher.overloads:
            dispatcher.add_overload(CompileResult._rebuild(context, *pickle.loads(stored)))

    read_or_build(path, f"the cpu kernels for {target}", build, load)
    return dispatcher.compile(signature)  # type: ignore[no-any-return]


def path_for(name: str, sources: Iterable[Path], key: object) -> Path:
    """The file for a build. The `repr` of `key` holds all else that decides its content, the processor included."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")}
    root = settings.pop("NUMBA_CACHE_DIR", None) or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tercet")
    versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, sys.abiflags
    parts = [path.read_bytes() for path in sorted(sources)], sorted(settings.items()), versions, key
    return Path(os.path.expanduser(root), f"{name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.nbc")


def read_or_build(path: Path, what: str, build: Callable[[], bytes], load: Callable[[bytes], _Loaded]) -> _Loaded:
    try:
        return load(_read(path))
    except Exception as error:  # damaged bytes can raise anything
        problems = [f"could not be read ({error})"] if os.path.exists(path) else []
    _log.info("Compiling %s; later starts reuse them", what)
    code = build()
    try:
        write_atomically(path, gzip.compress(code))
    except OSError as failure:
        problems.append(f"cannot be written ({failure.strerror}), so every start will compile; set NUMBA_CACHE_DIR")
    if problems:
        _log.warning("Compiled the kernels, as their cache %s %s", path, ", and ".join(problems))
    return load(code)


def _read(path: Path) -> bytes:
    if not (code := gzip.decompress(path.read_bytes())):  # gzip takes an empty file for a sound one
        raise ValueError("it is empty")
    return code
