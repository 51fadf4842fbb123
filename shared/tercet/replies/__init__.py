"""Reads and writes a model's replies by the `ReplyFormat` that describes them."""
