"""The `tercet` command: `serve` and its supervisor, the services' own commands, and the clients."""
