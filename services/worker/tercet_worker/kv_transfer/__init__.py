"""Blocks outside the cache: in main memory, in a folder, and on their way between workers. It runs in the gRPC process.

A block that cannot be had is computed, so nothing here can fail a request.
"""
