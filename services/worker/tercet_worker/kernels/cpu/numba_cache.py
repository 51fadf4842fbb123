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
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult

_log = logging.getLogger(__name__)


def load_or_compile(dispatcher: Any, signature: Any, sources: Iterable[Path], target: str) -> Callable[..., Any]:
    """The entry point of a function under `njit`. `sources` are all the files whose code it includes."""
    context = dispatcher.targetctx
    context.refresh()
    name = f"kernels-{target}-{_build_digest(sources, context)}.nbc"
    root = os.environ.get("NUMBA_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tercet")
    path, problems = Path(os.path.expanduser(root), name), []
    try:
        stored = pickle.loads(gzip.decompress(path.read_bytes()))
        dispatcher.add_overload(CompileResult._rebuild(context, *stored))
    except Exception as error:  # damaged bytes can raise anything
        if os.path.exists(path):
            problems.append(f"could not be read ({error})")
        _log.info("Compiling the cpu kernels for %s; later starts reuse them", target)
        dispatcher.compile(signature)
        try:
            _write(path, gzip.compress(serialize.dumps(dispatcher.overloads[signature.args]._reduce())))
        except OSError as failure:
            problems.append(f"cannot be written ({failure.strerror}), so every start will compile; set NUMBA_CACHE_DIR")
    if problems:
        _log.warning("Compiled the kernels, as their cache %s %s", path, ", and ".join(problems))
    return dispatcher.compile(signature)  # type: ignore[no-any-return]


def _build_digest(sources: Iterable[Path], context: Any) -> str:
    settings = {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")}
    settings.pop("NUMBA_CACHE_DIR", None)
    versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, sys.abiflags
    processor = context.codegen().magic_tuple()  # the system, the processor's model, and its features
    parts = [path.read_bytes() for path in sorted(sources)], sorted(settings.items()), versions, processor
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
