"""The `cpu` back end: Numba kernels over explicit vectors, compiled for the host.

Every sum runs in an order that the token's own position fixes, so a result does not depend on the other rows, on where
a prompt was cut into chunks, or on the number of threads.
"""
