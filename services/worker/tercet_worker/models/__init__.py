"""Models, made of `tercet_worker.layers`. A family is a file in the package for its kind, and a line in `registry`."""
