"""The `LLM` class: vLLM's offline API, as a client of a `tercet serve` of its own."""
