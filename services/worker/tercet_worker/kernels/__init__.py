"""The operations that models are written in, and the back ends that implement them.

`base` is the interface and `reference` its definition. `cpu/` and `triton/` are fast; `self_check` tries the latter.
"""
