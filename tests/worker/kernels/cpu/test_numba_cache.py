"""Whatever state the cpu kernels' cache is in, they run, with one warning at most."""

import inspect
import logging
import os
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tercet_worker.kernels import base
from tercet_worker.kernels.cpu import numba_cache
from tercet_worker.kernels.cpu.ops import linear, rope
from tercet_worker.kernels.cpu.ops.attention import paged_cache
from tercet_worker.kernels.cpu.quantized import rounding, routines
from tercet_worker.kernels.cpu.simd import cached, target, vectors

CODE = bytes(range(256)) * 9 + random.Random(0).randbytes(2000)


def flip_a_bit(data):
    return bytes(byte ^ (place == len(data) // 2) for place, byte in enumerate(data))


DAMAGES = [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: bytes(len(data)), flip_a_bit]


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Returns whether a start compiled, and its warnings."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, numba_cache.__name__)

    def start(source=Path(__file__), name="test"):
        caplog.clear()
        path = numba_cache.path_for(name, [source], None)
        assert numba_cache.read_or_build(path, "a test", lambda: CODE, bytes) == CODE
        return "Compiling" in caplog.text, [one.message for one in caplog.records if one.levelno > logging.INFO]

    yield start
    assert not list(Path(__file__).parent.rglob("*.nb[ci]"))


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_compiled_again_and_mended(start, tmp_path, damage):
    assert [start(), start()] == [(True, []), (False, [])]
    [path] = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    compiled, [warning] = start()
    assert compiled
    assert f"{path} could not be read" in warning
    assert start() == (False, [])


def test_a_folder_that_cannot_be_made_costs_one_warning(start, tmp_path):
    (tmp_path / "cache").touch()  # unlike permissions, this stops root too
    compiled, [warning] = start()
    assert compiled
    assert "set NUMBA_CACHE_DIR" in warning
    assert start(name="another") == (True, [])


def test_a_write_that_fails_midway_leaves_nothing_behind(start, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        _, [warning] = start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot be written (File too large)" in warning
    assert list((tmp_path / "cache").iterdir()) == []


def test_other_sources_do_not_share_a_file_and_another_install_does(start, tmp_path):
    (copy := tmp_path / "copy.py").write_bytes(Path(__file__).read_bytes())
    assert [start()[0], start(copy)[0]] == [True, False]
    copy.write_text("changed")
    assert [start(copy)[0], start()[0]] == [True, False]


def test_a_key_covers_what_a_module_imports_and_no_other_operation():
    def files(*modules):
        return {Path(inspect.getfile(module)) for module in modules}

    sources = numba_cache.sources_of(rope.__name__)
    assert sources >= files(rope, paged_cache, cached, vectors, target, base)
    assert not sources & files(linear, routines)
    assert numba_cache.sources_of(routines.__name__) >= files(rounding)  # imported as a member of its package


def test_unlike_processors_that_start_at_once_each_get_their_own_code(tmp_path):
    program = """
import logging, sys
from llvmlite import binding
if sys.argv[1] == "older":  # as Numba would find it, rather than by a setting
    binding.get_host_cpu_name = lambda: "generic"
import ctypes
from tercet_worker.kernels.cpu import compiler
logging.basicConfig(level="INFO")
code = compiler.load("Triple", compiler.__name__, {"triple": (lambda number: 3 * number, [int])})
print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address("triple"))(14))
"""

    def start(processor):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", program, processor], env=environment, capture_output=True, text=True
        )
        assert (done.stdout, "WARNING" in done.stderr) == ("42\n", False), done.stderr
        return "Compiling" in done.stderr

    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(start, ["host", "host", "older"])) >= 2
    assert len(list(tmp_path.iterdir())) == 2
    assert [start("host"), start("older")] == [False, False]
