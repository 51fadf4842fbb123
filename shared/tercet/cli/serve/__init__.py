"""The `tercet serve` command, which runs all three services on one machine."""
