import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

# The most for one block. An A100 runs the same tiles as an A10 or an L4, which have the least.
SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
SPILLED_BYTES = 32  # the assembler may spill a few registers just to fit one more block on an SM
PLAIN = {"rms_norm", "rope_and_cache", "paged_attention", "merge_segments", "apply_token_bitmask", "sample"}
PRODUCTS = {"linear", "top_experts", "group_pairs", "expert_linear", "sum_experts"}
QUANTIZED = PRODUCTS | {"sum_splits", "widen"}
# Q5_K needs the most registers. FP8 needs the most shared memory, and sm_80 has no type for it.
CASES = {
    90: (
        ["plain", "fp8-cache", "operations", "16-bit", "FP8 by block"],
        PLAIN | QUANTIZED | {"large_linear", "round_to_fp8"},
    ),
    80: (["plain", "fp8-cache", "16-bit", "Q5_K"], PLAIN | QUANTIZED),
    89: (["FP8 by row"], QUANTIZED | {"round_to_fp8"}),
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
        assert {report["kernel"] for report in reports} >= CASES[architecture][1]
        assert [report for report in reports if report["spilled"] > SPILLED_BYTES or report["shared"] > most] == []
