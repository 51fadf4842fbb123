"""Stubs generated from proto/ by `make proto`."""

PROTOCOL_REVISION = 3
"""As `ModelCard.protocol_revision` describes it."""
