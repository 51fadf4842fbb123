"""Grammars and thinking budgets, as masks over the vocabulary."""
