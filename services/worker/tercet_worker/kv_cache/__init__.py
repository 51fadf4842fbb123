"""The paged cache: what each layer needs of it, and who holds which block."""
