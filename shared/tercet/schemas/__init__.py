"""JSON schemas: read in one dialect, and rewritten into what llguidance enforces."""
