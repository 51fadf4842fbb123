"""The engine's processes, and what passes between them."""
