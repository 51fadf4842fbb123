"""The `cpu` back end: Numba kernels over explicit vectors, compiled for the host.

Every sum runs in an order that the token's own position fixes, so a result does not depend on the other rows, on where
a prompt was cut into chunks, or on the number of threads.

From the bottom up: `target` (the instruction set), `native` and `vectors` (what Numba lacks), `tiles` (register-blocked
products), the operations (`linear`, `attention`, `rowwise`, `activations`, `sampling`), `instruction` (a call of one,
as a record), `interpreter` and `team` (threads that run a list of them), and `memory` and `backend` (torch tensors in,
instructions out). `numba_cache` keeps the machine code between starts.
"""
