import hashlib
import os
import subprocess
import sys

# It compiles for a card that need not be here, which Triton's interpreter cannot do.
TRITON_PROGRAM = """
import hashlib, logging, triton
from triton.backends.compiler import GPUTarget
from tercet_worker.kernels.triton import cache, rowwise

logging.basicConfig()
cache.install()
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
constants = {"WIDTH": 64, "BLOCK": 64, "GATE": "silu", "OVERLAP": False}
signature = {"out": "*fp16", "x": "*fp16", **dict.fromkeys(constants, "constexpr")}
for line in open(0):
    triton.knobs.cache.dir, cache.CheckedCache.warned = line.strip(), False
    source = triton.compiler.ASTSource(rowwise.act_and_mul, signature, constants)
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(hashlib.sha256(kernel.kernel).hexdigest(), hits.pop(), cache.CheckedCache.warned, flush=True)
"""


def test_triton_compiles_again_what_is_damaged_or_cannot_be_stored(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", TRITON_PROGRAM], env=environment, **pipes) as process:

        def start(folder):
            """Whether the kernel was found in the cache, and whether there was a warning."""
            print(folder, file=process.stdin)
            code, *outcome = process.stdout.readline().split()
            assert code == hashlib.sha256(expected or next(folder.glob("*/act_and_mul.cubin")).read_bytes()).hexdigest()
            return [word == "True" for word in outcome]

        expected, cache = b"", tmp_path / "cache"
        assert start(cache) == [False, False]
        cache = cache.rename(tmp_path / "mounted elsewhere")
        [cubin] = cache.glob("*/act_and_mul.cubin")
        expected = cubin.read_bytes()
        assert start(cache) == [True, False]
        for path in (cubin, cubin.with_suffix(".json"), cubin.with_suffix(".json.group")):
            path.write_bytes(path.read_bytes()[:-9])
            assert [start(cache), start(cache)] == [[False, True], [True, False]]
        cubin.unlink()
        assert start(cache) == [False, False]
        cubin.unlink()
        cubin.mkdir()  # so a write fails after others have not, as when a disk fills
        assert start(cache) == [False, True]
        (tmp_path / "file").touch()
        assert start(tmp_path / "file") == [False, True]
