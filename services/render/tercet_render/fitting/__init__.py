"""Rewrites a history and its tools, as little as it can, into a form that a prompt format shows whole."""
