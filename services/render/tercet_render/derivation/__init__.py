"""Derives how a model writes reasoning and calls from its chat template, by rendering it with probe values."""
