"""Models, each written once over the operations in `tercet_worker.kernels`."""
