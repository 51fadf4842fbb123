"""The worker service: token ids in, token ids out. Private: nothing here is a stable Python API.

The gRPC process starts in `main` and runs `server`. Through `executor` it starts a process for each rank, where
`loading` builds an `engine`. A request goes down from `server` to `executor`, `engine`, `models` and `kernels`, and
imports run the same way.
"""

__all__: list[str] = []
