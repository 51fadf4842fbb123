"""The render service: messages and text in, token ids out. Private: nothing here is a stable Python API."""
