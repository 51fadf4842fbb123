"""Linear layers. `matmul`, `fp8` and `dequantize` hold the kernels, and `packing` lays out a quantized weight.

`products` has the ways to multiply, `tiles` their sizes, and `methods` checks them and chooses among them.
"""
