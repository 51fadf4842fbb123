"""Runs a request: plans it, admits it and generates its tokens. Nothing here knows of HTTP."""
