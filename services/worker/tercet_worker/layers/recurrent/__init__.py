"""Mixers that keep a state of a fixed size for each sequence, in place of keys and values."""
