"""The `triton` back end, for NVIDIA GPUs.

`rowwise`, `attention` and `sampling` hold the kernels that every model uses, with those in `linear`. `backend` launches
them, `cache` keeps them between starts, and `tuned` has a card's fastest tiles. `operations` has what only some models
use.
"""
