"""ASGI plumbing: connections, keys, bodies, errors and event streams."""
