"""Continuous batching over a paged cache. It knows no transport, no text and no particular device."""
