"""The worker service: token ids in, token ids out. Private: nothing here is a stable Python API."""
