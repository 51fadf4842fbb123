"""Random weights in the layout of each format, for the tests here and for bench/gpu.py."""

import math
from typing import Any

import torch

from tercet_worker.kernels.quantized_weight import FP8_DTYPES, Groups, QuantizedWeight

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
F32, F16, BF16, ROW = torch.float32, torch.float16, torch.bfloat16, None

# A factor is its group's size, and a dtype or a range of whole numbers.
FORMATS: dict[str, dict[str, Any]] = {
    "int8": {"bits": 8, "zero_point": 128, "scales": [(128, BF16)]},
    "int4": {"bits": 4, "scales": [(64, F16)], "offsets": [(64, F16)]},
    "W8A8": {"bits": 8, "zero_point": 128, "scales": [(ROW, F32)]},
    "W4A16": {"bits": 4, "zero_point": 8, "scales": [(128, BF16)]},
    "AWQ": {"bits": 4, "zero_point": (128, range(16)), "scales": [(128, F16)]},
    "GPTQ 8-bit": {"bits": 8, "zero_point": (64, range(256)), "scales": [(64, F16)]},
    "FP8 by row": {"bits": 8, "code_type": "fp8_e4m3", "scales": [(ROW, F32)]},
    "FP8 by block": {"bits": 8, "code_type": "fp8_e4m3", "scales": [(128, F32)]},
    "NVFP4": {"bits": 4, "table": E2M1, "scales": [(16, torch.float8_e4m3fn), (ROW, F32)]},
    "MXFP4": {"bits": 4, "table": E2M1, "scales": [(32, torch.float8_e8m0fnu)]},
    "Q8_0": {"bits": 8, "zero_point": 128, "scales": [(32, F16)]},
    "Q4_0": {"bits": 4, "zero_point": 8, "scales": [(32, F16)]},
    "Q5_1": {"bits": 5, "scales": [(32, F16)], "offsets": [(32, F16)]},
    "IQ4_NL": {"bits": 4, "table": IQ4_NL, "scales": [(32, F16)]},
    "Q2_K": {"bits": 2, "scales": [(16, range(16)), (256, F16)], "offsets": [(16, range(16)), (256, F16)]},
    "Q3_K": {"bits": 3, "zero_point": 4, "scales": [(16, range(-32, 32)), (256, F16)]},
    "Q4_K": {"bits": 4, "scales": [(32, range(64)), (256, F16)], "offsets": [(32, range(64)), (256, F16)]},
    "Q5_K": {"bits": 5, "scales": [(32, range(64)), (256, F16)], "offsets": [(32, range(64)), (256, F16)]},
    "Q6_K": {"bits": 6, "zero_point": 32, "scales": [(16, range(-128, 128)), (256, F16)]},
}
UNUSUAL: dict[str, dict[str, Any]] = {
    "E5M2": {"bits": 8, "code_type": "fp8_e5m2", "scales": [(ROW, F32)]},
    "MXFP8": {"bits": 8, "code_type": "fp8_e4m3", "scales": [(32, torch.float8_e8m0fnu)]},
    "a table of fractions": {
        "bits": 4,
        "table": tuple(math.tan(n / 6 - 1.2) for n in range(16)),
        "scales": [(64, F32)],
    },
    "7 bits in groups of 96": {"bits": 7, "zero_point": (96, range(128)), "scales": [(96, torch.float64)]},
    "3 bits in groups of 5": {"bits": 3, "zero_point": 3, "scales": [(5, F16)]},
    "zero points by row": {"bits": 4, "zero_point": (ROW, range(16)), "scales": [(ROW, F16)]},
    "offsets by row": {"bits": 2, "scales": [(ROW, F16)], "offsets": [(ROW, F16)]},
}


def random_weight(name: str, rows: int, columns: int) -> QuantizedWeight:
    """Its values are near `columns ** -0.5` in size."""
    spec = (FORMATS | UNUSUAL)[name]

    def groups(size: int | None, kind: range | torch.dtype, typical: float = 1.0) -> Groups:
        shape = rows, math.ceil(columns / (size or columns))
        if isinstance(kind, range):
            values = torch.randint(kind.start, kind.stop, shape, dtype=torch.int8 if kind.start else torch.uint8)
        else:
            values = (typical * 2 ** (2 * torch.rand(shape) - 1)).to(kind)
        return Groups(values, size or columns)

    def factors(kinds: list[Any], typical: float) -> tuple[Groups, ...]:
        inner = [groups(*kind) for kind in kinds[:-1]]
        typical /= math.prod(float(one.values.float().abs().max()) or 1 for one in inner)
        return (*inner, groups(kinds[-1][0], kinds[-1][1], typical)) if kinds else ()

    code_type: Any = "table" if "table" in spec else spec.get("code_type", "int")
    codes = torch.randint(1 << spec["bits"], (rows, columns), dtype=torch.uint8)
    largest = max(spec.get("table", [1 << spec["bits"] - 1]))
    if dtype := FP8_DTYPES.get(code_type):
        codes[~codes.view(dtype).float().isfinite()] = 1
        largest = torch.finfo(dtype).max / 2
    zero_point, typical = spec.get("zero_point", 0), columns**-0.5
    return QuantizedWeight(
        codes,
        spec["bits"],
        factors(spec["scales"], typical / largest),
        code_type,
        spec.get("table", ()),
        groups(*zero_point) if isinstance(zero_point, tuple) else zero_point,
        factors(spec.get("offsets", []), typical),
    )
