import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.worker.gpu.machine_code import racing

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
        assert [report for report in reports if report["races"]] == []
        assert all(one["warpgroups"] and one["copy_engine"] for one in reports if one["kernel"] == "large_linear")
        assert architecture == 90 or not any(report["warpgroups"] or report["copy_engine"] for report in reports)


def test_a_write_to_the_operand_of_an_unfinished_product_is_found():
    loop = """
.L_x_1:
    /*00*/ LDG.E.64 R10, desc[UR4][R2.64] ;
    /*10*/ HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR8], R24, gsb0 ;
    /*20*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR8], R24, gsb0 ;
    /*30*/ WARPGROUP.DEPBAR.LE gsb0, {} ;
    /*40*/ MOV R4, RZ ;
    /*50*/ @P0 BRA `(.L_x_1) ;
    """
    assert racing(loop.format("0x1")) == ["LDG.E.64 R10, desc[UR4][R2.64]"]
    assert racing(loop.format("0x0")) == []
