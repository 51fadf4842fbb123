import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

# The most for one block. An A100 runs the same tiles as an A10 or an L4, which have the least.
SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
PLAIN = {
    *("rms_norm", "act_and_mul", "rope_and_cache", "paged_attention", "merge_segments", "linear"),
    *("log_softmax", "apply_token_bitmask", "summarize", "sample"),
}
QUANTIZED, FP8 = {"dequantizing_linear", "sum_splits", "widen"}, {"round_to_fp8", "fp8_linear"}
# Q5_K needs the most registers. FP8 needs the most shared memory, and sm_80 has no type for it.
CASES = {
    80: (["plain", "Q5_K", "FP8 by row"], PLAIN | QUANTIZED),
    89: (["FP8 by block"], QUANTIZED | FP8),
    90: (["plain", "FP8 by row"], PLAIN | QUANTIZED | FP8),
    100: (["FP8 by block"], QUANTIZED | FP8),
}


@pytest.mark.timeout(900)
def test_every_kernel_compiles_within_shared_memory_and_without_spills():
    def compile_for(architecture):
        command = [sys.executable, "-m", "tests.worker.gpu.compile_for", str(architecture), *CASES[architecture][0]]
        return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)

    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(CASES, pool.map(compile_for, CASES), strict=True))
    for architecture, result in results.items():
        assert result.returncode == 0, result.stderr[-3000:]
        reports, most = [json.loads(line) for line in result.stdout.splitlines()], SHARED_BYTES[architecture]
        assert {report["kernel"] for report in reports} == CASES[architecture][1]
        assert [report for report in reports if report["spilled"] or report["shared"] > most] == []
