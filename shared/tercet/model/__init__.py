"""A model's files, and what they say about it."""
