"""The gateway: HTTP in, gRPC out, and no state of its own. Private: nothing here is a stable Python API."""
