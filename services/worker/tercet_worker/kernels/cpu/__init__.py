"""The `cpu` back end: Numba kernels over explicit vectors, compiled for the host.

Every sum runs in an order that the token's own position fixes, so a result does not depend on the other rows, on where
a prompt was cut into chunks, or on the number of threads.

The operations are in `ops/`, and are written with the parts in `simd/`. `backend` makes them from torch tensors.
`program` lists them in memory, and `thread_pool` runs such a list, with each thread in `task_loop`.
"""
