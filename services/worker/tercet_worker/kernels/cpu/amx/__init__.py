"""Linear layers on Intel's AMX: eight tile registers, each of up to 16 rows of 64 bytes, and their matrix products.

`integer` multiplies quantized weights. It gives the very bits of the vector kernels, so a step uses whichever is faster
for its rows. `bfloat16` adds in an order of its own, so a worker uses it for every row count or for none. `backend`
compiles both, has `probe` run them in another process, and compares them with the vector kernels before it uses them.

The code is called by address and is small enough to compile at each start, so no cached file holds a tile instruction.
"""
