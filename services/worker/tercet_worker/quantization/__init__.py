"""Quantized weights, and the formats that they have on disk."""
