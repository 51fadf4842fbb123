"""Quantized weights: `packing` lays one out, and `packed_matrix` checks and chooses among its `products`."""
