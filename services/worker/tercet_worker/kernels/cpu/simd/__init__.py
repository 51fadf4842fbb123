"""What kernels are written with: pointers, vectors and the inner loops that operations share."""
