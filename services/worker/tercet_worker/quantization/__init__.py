"""Quantized weights. A format on disk is a module here and a case in `registry`; `int8` and `int4` are made at load."""
