"""Stubs generated from proto/ by `make proto`."""

PROTOCOL_REVISION = 1
"""As `ModelCard.protocol_revision` describes it."""
