"""How a model that does not generate turns its hidden states into vectors or scores, as its files and flags say."""
