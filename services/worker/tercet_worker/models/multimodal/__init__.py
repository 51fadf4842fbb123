"""Decoders that take images too, and their vision encoders."""
