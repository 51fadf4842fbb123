"""Random quantized weights in each format's own shape, and a plain model of the cpu kernels' arithmetic on them."""

from dataclasses import replace
from typing import NamedTuple

import torch

from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
ROW = 0  # as a group's size
HALF, SINGLE, E4M3, E8M0 = torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu
NIBBLE, SIX_BITS, SIGNED = range(16), range(64), range(-128, 128)


class Format(NamedTuple):
    bits: int
    bits_on_disk: float | None  # for each weight, with its share of the scales
    rounded_by: int | None  # the activations' group, where the rows are long; None if they stay in float32
    scales: tuple
    zero_point: int | None = 0  # None for one in each group
    offsets: tuple = ()
    code_type: str = "int"
    table: tuple = ()


def k_quant(bits, bits_on_disk, size, values):
    factors = ((size, values), (256, HALF))
    return Format(bits, bits_on_disk, size, factors, offsets=factors)


FORMATS = {
    "Q4_0": Format(4, 4.5, 32, ((32, HALF),), 8),
    "Q5_1": Format(5, 6, 32, ((32, HALF),), offsets=((32, HALF),)),
    "Q8_0": Format(8, 8.5, 32, ((32, HALF),), 128),
    "Q2_K": k_quant(2, 2.625, 16, NIBBLE),
    "Q3_K": Format(3, 3.4375, 16, ((16, SIGNED), (256, HALF)), 4),
    "Q4_K": k_quant(4, 4.5, 32, SIX_BITS),
    "Q6_K": Format(6, 6.5625, 16, ((16, SIGNED), (256, HALF)), 32),
    "IQ4_NL": Format(4, 4.5, 32, ((32, HALF),), code_type="table", table=IQ4_NL),
    "AWQ": Format(4, 4.15625, 128, ((128, torch.bfloat16),), None),
    "int8 by row": Format(8, 8, 128, ((ROW, SINGLE),), 128),
    "NVFP4": Format(4, 4.5, 16, ((16, E4M3), (ROW, SINGLE)), code_type="table", table=E2M1),
    "MXFP4": Format(4, 4.25, 32, ((32, E8M0),), code_type="table", table=E2M1),
    "E4M3 by block": Format(8, 8, None, ((128, SINGLE),), code_type="fp8_e4m3"),
    "E5M2 by row": Format(8, 8, None, ((ROW, SINGLE),), code_type="fp8_e5m2"),
}
# No file has these. The last two fit no layout.
ODD_FORMATS = {
    "7 bits by 24": Format(7, None, 8, ((24, torch.float64),), None, ((24, HALF),)),
    "a zero point by row": Format(8, None, 128, ((ROW, HALF),), None),
    "groups of 3": Format(4, None, None, ((3, HALF),), 8),
    "a table of fractions": Format(4, None, None, ((64, HALF),), code_type="table", table=[i / 7 for i in range(16)]),
}
ALL_FORMATS = FORMATS | ODD_FORMATS


def random_weight(name, rows, columns):
    form = ALL_FORMATS[name]

    def groups(size, kind):
        shape = rows, -(-columns // (size or columns))
        if isinstance(kind, range):
            values = torch.randint(kind.start, kind.stop, shape, dtype=torch.int8 if kind.start else torch.uint8)
        else:
            values = (torch.rand(shape) / 50 + 0.001).to(kind)
        return Groups(values, size or columns)

    codes = torch.randint(1 << form.bits, (rows, columns), dtype=torch.uint8)
    if form.code_type.startswith("fp8"):  # not those that stand for NaN or infinity
        codes = codes & 0x80 | (codes & 0x7F).clamp(max=0x7E if form.code_type == "fp8_e4m3" else 0x7B)
    scales, offsets = (tuple(groups(*factor) for factor in factors) for factors in (form.scales, form.offsets))
    zero = groups(form.scales[0][0], range(1 << form.bits)) if form.zero_point is None else form.zero_point
    return QuantizedWeight(codes, form.bits, scales, form.code_type, tuple(form.table), zero, offsets)


def shuffled(weight, unused=0):
    """With its columns in another order, and some that multiply nothing."""
    return replace(weight, column_inputs=(torch.randperm(weight.codes.shape[1]) - unused).clamp(min=-1))


def with_extremes(weight, x):
    """The first rows of each hold one value throughout, so that their products are the largest there can be."""
    codes, x = weight.codes.clone(), x.clone()
    codes[:3] = torch.tensor([0, codes.max(), min(7, codes.max())])[:, None]  # 7 is the top of FP4's table
    x[:2] = torch.tensor([[1.0], [-1.0]])
    return replace(weight, codes=codes), x


def rounded(x, size):
    """To 8 bits, with a scale for each `size` columns of a row."""
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=2**-100)
    inverse, scale = torch.full_like(largest, 127) / largest, largest.double() / 127
    return ((groups * inverse).round() * scale).flatten(1)[:, : x.shape[1]]


def product(x, weight, size):
    """float64 `x @ weight.T`, with `x` rounded in the order of the weight's own columns."""
    if (inputs := weight.column_inputs) is not None:
        x, weight = torch.where(inputs >= 0, x[:, inputs], 0), replace(weight, column_inputs=None)
    return (rounded(x, size) if size else x.double()) @ weight.dequantize().double().T
