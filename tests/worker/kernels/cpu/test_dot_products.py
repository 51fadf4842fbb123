"""Each way to multiply bytes that suits this vector width. `test_instruction_sets` runs these at the other widths."""

import numpy as np
import pytest
import torch
from llvmlite import binding

from tercet_worker.kernels.cpu import matrices
from tercet_worker.kernels.cpu.backend import CpuKernels
from tercet_worker.kernels.cpu.machine_code import Processor, host
from tercet_worker.kernels.cpu.quantized import packing, routines, tiles
from tercet_worker.kernels.cpu.simd import target
from tests.worker.kernels.cpu.formats import random_weight, with_extremes

# The feature to turn the other way, for the width's other dot product.
FEATURE = {"avx512": "avx512vnni", "avx2": "avxvnni", "neon": "dotprod"}[target.NAME]


def processors():
    """With the feature and without, as far as this host can run them."""
    own = host()
    present = binding.get_host_cpu_features().get(FEATURE) or own.has(FEATURE)
    others = [feature for feature in own.features.split(",") if feature[1:] != FEATURE]
    other = own._replace(features=",".join([*others, "-+"[not own.has(FEATURE)] + FEATURE]))
    return [own, other] if present else [own]


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "IQ4_NL"])
def test_the_largest_products_give_the_same_bits_with_and_without_the_dot_instruction(monkeypatch, name):
    weight, x = with_extremes(random_weight(name, 70, 512), torch.randn(29, 512))
    kernels, results = CpuKernels(torch.float32, threads=1), []
    for processor in processors():
        monkeypatch.setattr(matrices, "host", lambda processor=processor: processor)
        matrix = kernels.matrix(weight)
        results.append(torch.cat([kernels.linear(x[:rows], matrix) for rows in (2, 8, 29)]))
    kernels.close()
    expected = x @ weight.dequantize().T
    assert (results[0][-29:] - expected).norm() < 0.01 * expected.norm()
    assert torch.equal(results[0], results[-1])


def arm_instructions(features):
    """The words of a tile that is compiled for aarch64. Only a process with NEON's width can ask for them."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    layout = packing.describe(random_weight("MXFP4", 1, 32)).layout
    emitters = {"multiply": (tiles.emit_multiply_packed, len(tiles.Operands._fields))}
    code = routines.compile_object(Processor("aarch64-unknown-linux-gnu", "generic", features), layout, emitters)
    return np.frombuffer(code, np.uint32, len(code) // 4)


if __name__ == "__main__":
    for features, wanted in (("+neon,+dotprod", {"sdot", "tbl"}), ("+neon", {"smull", "tbl"})):
        words = arm_instructions(features)
        opcodes = {"sdot": 0x4E809400, "smull": 0x0E20C000, "tbl": 0x4E000000}
        assert {name for name, opcode in opcodes.items() if (words & 0xFFE0FC00 == opcode).sum() > 100} == wanted
