"""Encoders, which read a whole input at once and end in a pooler."""
