import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

# The most for one block. An A100 runs the same tiles as an A10 or an L4, which have the least.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
KERNELS = {
    *("rms_norm", "act_and_mul", "rope_and_cache", "paged_attention", "merge_splits", "linear"),
    *("log_softmax", "apply_token_bitmask", "sample"),
}


@pytest.mark.timeout(900)
def test_every_kernel_compiles_within_shared_memory_and_without_spills():
    def compile_for(architecture):
        command = [sys.executable, "-m", "tests.worker.gpu.compile_for", str(architecture)]
        return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(compile_for, SHARED_BYTES))
    for most, result in zip(SHARED_BYTES.values(), results, strict=True):
        assert result.returncode == 0, result.stderr[-3000:]
        reports = [json.loads(line) for line in result.stdout.splitlines()]
        assert {report["kernel"] for report in reports} == KERNELS
        assert {report["BLOCK_ROWS"] for report in reports if report.get("INT8")} == {16, 64}
        assert [report for report in reports if report["spilled"] or report["shared"] > most] == []
