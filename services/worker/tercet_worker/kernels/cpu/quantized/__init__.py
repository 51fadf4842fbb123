"""Machine code for quantized matrices, generated from a description of their format.

`layout` describes how a format is packed, and `packing` packs it. `panel` reads it back in vectors, `rounding` takes
activations to 8 bits, and `tiles` multiplies the two with the instructions in `instructions`. `routines` compiles all
that for one layout when a model first needs it. The operations in `ops/quantized.py` call it by address, so it is no
part of the Numba kernels' build.

Every tile, on every instruction set, adds a row's groups in column order with this arithmetic:

    whole = sum((code - zero) * rounded_activation)             exact, in int32
    total = fma(float(whole) * weight_scale, activation_scale, total)
    total = fma(-weight_offset, activation_sum, total)          if the format has offsets or zero points by group

FP8 weights meet float32 activations instead: a group's products are one chain of fused multiply-adds.
"""
