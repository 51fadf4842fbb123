"""The `tercet run-batch` command."""
