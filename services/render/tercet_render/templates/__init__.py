"""Jinja chat templates: where they come from, the sandbox that runs them, and what can be learned about them."""
