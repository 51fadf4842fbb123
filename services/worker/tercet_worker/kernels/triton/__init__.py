"""The `triton` back end, for NVIDIA GPUs.

`rowwise`, `attention` and `sampling` hold the kernels that every model uses, with those in `linear`. `backend` launches
them, and `cache` keeps them between starts. `operations` has what only some models use.
"""
