"""JSON schemas: read into one dialect, and checked against finished values."""
