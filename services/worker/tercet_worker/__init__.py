"""The worker service: token ids in, token ids out. Private: nothing here is a stable Python API.

The gRPC process starts in `main`. `service` answers calls with `gateway_stream`, `pool_calls`, `staging`, `embeds`
and `adapters/`; `translate` and `dispatch` turn them into orders, and `reports` tells of the load. `engine_client`
starts the engine's processes, wired by `seats`. `ipc` and `options` are all that passes between the two sides.

Each of those starts in `engine_process`. It joins the other ranks (`process_group`), and `loader` builds `engine/` from
`models/` and `kernels/`, as `backends`, `sizing` and `speculating` decide. Then `lockstep` loops: it reads orders from
a `channel`, and `intake` hands them over, with grammars from `guides`.
"""

__all__: list[str] = []
