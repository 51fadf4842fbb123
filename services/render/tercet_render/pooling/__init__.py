"""Inputs for models that pool. `preprocessor` makes them, for a request or for an IO processor `plugin`."""
