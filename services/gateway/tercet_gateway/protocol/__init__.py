"""The internal request, and the fields that dialects share. Nothing here does I/O."""
