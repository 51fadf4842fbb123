"""Decoders whose every layer is attention and an MLP."""
