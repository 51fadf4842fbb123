"""The `triton` back end, for NVIDIA GPUs: cuBLAS for linear layers, Triton for the rest."""
