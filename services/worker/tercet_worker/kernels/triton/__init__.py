"""The `triton` back end, for NVIDIA GPUs: cuBLAS for 16-bit linear layers, Triton for the rest.

`rowwise`, `attention`, `sampling`, `matmul`, `fp8` and `dequantize` hold the kernels. `backend` launches them, and
`cache` keeps them between starts. A quantized weight is laid out by `packing` and multiplied by one of `products`,
which `packed_matrix` checks and chooses among.
"""
