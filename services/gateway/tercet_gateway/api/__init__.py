"""HTTP: one module for each dialect, each a thin translation to one request and from one stream of deltas."""
