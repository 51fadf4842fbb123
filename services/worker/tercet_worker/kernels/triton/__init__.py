"""The `triton` back end, for NVIDIA GPUs: cuBLAS for linear layers, Triton for the rest.

`rowwise`, `attention`, `sampling` and `matmul` hold the kernels. `backend` launches them, and `cache` keeps them
between starts.
"""
