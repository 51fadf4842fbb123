"""Gathers the machines of one worker, before any loads a weight. Node 0 listens, and refuses nodes that differ from it.

Nodes exchange lines of JSON. Once all have come, the listening socket goes to torch.distributed.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import os
import socket
import time
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tercet import __version__
from tercet.model import checkpoint
from tercet.runtime import lifecycle
from tercet.runtime.engine_args import EngineArgs
from tercet.runtime.errors import StartupError
from tercet.runtime.lifecycle import host_port
from tercet.runtime.settings import WorkerSettings
from tercet_worker.config import EngineConfig, Network

_log = logging.getLogger(__name__)
_OWN_FLAGS = {"node_rank", "num_threads", "gpu_memory_utilization", "kv_cache_memory_bytes"}
"""Of the engine's flags, only these may differ between nodes."""
_GREETING_S, _RETRY_S, _MAX_LINE_BYTES = 5, 0.5, 1 << 15
_NUM_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 14  # over all the files


@dataclass(frozen=True)
class Nodes:
    """As one of them sees them. The defaults are those of a worker on one machine."""

    links: dict[int, socket.socket] = field(default_factory=dict)  # node 0's to the others, or another's to node 0
    network: Network | None = None
    listener: socket.socket | None = None  # node 0's


def join(settings: WorkerSettings, config: EngineConfig) -> Nodes:
    if settings.nnodes == 1:
        return Nodes()
    return (_join_leader if settings.node_rank else _wait_for_followers)(settings, _describe(config))


def encode(**message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _describe(config: EngineConfig) -> dict[str, Any]:
    """All that nodes must share, by the name that an error gives it, with the likeliest causes first."""
    model = config.model
    files = [] if config.load_format == "dummy" else checkpoint.weight_files(model.folder, model.hf_config)
    flags = [flag.name for flag in fields(EngineArgs) if flag.name not in _OWN_FLAGS]
    hf_config = json.dumps(model.hf_config, sort_keys=True).encode()
    return {
        "Tercet's version": __version__,
        "torch's version": importlib.metadata.version("torch").partition("+")[0],
        **{f"--{name.replace('_', '-')}": getattr(config, name) for name in flags},
        "the digest of config.json with --hf-overrides": hashlib.sha256(hf_config).hexdigest()[:12],
        "--max-model-len": model.max_model_len if model.max_model_len_given else None,
        "the digest of the weights": _sample_files(files),
    }


def _sample_files(paths: list[Path]) -> str:
    """No two stages read the same tensors, so nothing later would show that they come from different checkpoints."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb", buffering=0) as file:
                digest.update(str(size := path.stat().st_size).encode())
                for offset in range(0, size, max(_SAMPLE_BYTES, size * len(paths) // _NUM_SAMPLES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        except OSError as error:
            raise StartupError(f"Cannot read {path} ({error.strerror}); download it again.") from None
    return digest.hexdigest()[:12]


def _wait_for_followers(settings: WorkerSettings, setup: dict[str, Any]) -> Nodes:
    listener = lifecycle.listen(settings.master_addr, settings.master_port, "--master-port", "--master-addr")
    address, timeout_s = host_port(*listener.getsockname()[:2]), settings.distributed_timeout_seconds
    _log.info("Waiting up to %g s for the other nodes to join at %s", timeout_s, address)
    if lifecycle.is_loopback(listener.getsockname()[0]):
        _log.warning("Only nodes on this machine can join there; for others, give --master-addr its network address")
    links, deadline = dict[int, socket.socket](), time.monotonic() + timeout_s
    while missing := [node for node in range(1, settings.nnodes) if not _is_open(links.get(node))]:
        try:
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            link, _ = listener.accept()
        except TimeoutError:
            who = f"Node {missing[0]}" if len(missing) == 1 else f"Nodes {', '.join(map(str, missing))}"
            late = f"{who} did not join at {address} within {timeout_s:g} s"
            advice = "check that each runs and can reach that address, or raise --distributed-timeout-seconds"
            raise _refuse(f"{late}; {advice}.", *links.values()) from None
        hello = _receive(link, _GREETING_S)
        if not (isinstance(node := hello.get("node"), int) and isinstance(theirs := hello.get("setup"), dict)):
            link.close()  # a probe, or a client with the wrong port
            continue
        for name, own in setup.items():
            if (other := theirs.get(name)) != own:
                difference = f"{name} is {json.dumps(own)} on node 0 and {json.dumps(other)} on node {node}"
                raise _refuse(f"The nodes differ: {difference}; make them the same.", link, *links.values())
        if node not in range(1, settings.nnodes) or _is_open(links.get(node)):
            raise _refuse(f"Two nodes have --node-rank {node}; give each its own.", link, *links.values())
        links[node] = link
    for link in links.values():
        _send(link, start=True)
    own_address = links[1].getsockname()[0]
    return Nodes(links, Network(own_address, settings.master_port, _interface_of(own_address)), listener)


def _join_leader(settings: WorkerSettings, setup: dict[str, Any]) -> Nodes:
    address, timeout_s = host_port(settings.master_addr, settings.master_port), settings.distributed_timeout_seconds
    _log.info("Waiting up to %g s for node 0 at %s", timeout_s, address)
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            link = socket.create_connection((settings.master_addr, settings.master_port), _GREETING_S)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        else:
            _send(link, node=settings.node_rank, setup=setup)
            reply = _receive(link, timeout_s + _GREETING_S)  # node 0 answers once all have come, or its time is up
            if refusal := reply.get("refusal"):
                raise StartupError(str(refusal))
            if reply.get("start"):
                network = Network(link.getpeername()[0], settings.master_port, _interface_of(link.getsockname()[0]))
                return Nodes({0: link}, network)
            link.close()
            cause = "what listens there is not waiting for nodes"
        if time.monotonic() > deadline:
            raise StartupError(
                f"Node 0 did not answer at {address} within {timeout_s:g} s ({cause}); "
                "check --master-addr and --master-port, or raise --distributed-timeout-seconds."
            )
        time.sleep(_RETRY_S)


def _refuse(reason: str, *links: socket.socket) -> StartupError:
    for link in links:
        _send(link, refusal=reason)
    return StartupError(reason)


def _send(link: socket.socket, **message: Any) -> None:
    with contextlib.suppress(OSError):  # the next read shows it
        link.sendall(encode(**message))


def _receive(link: socket.socket, timeout_s: float) -> dict[str, Any]:
    """Empty unless an object comes in time. What follows its line stays in the socket."""
    link.settimeout(timeout_s)
    with contextlib.suppress(OSError, ValueError, RecursionError), link.makefile("rb", buffering=0) as file:
        if isinstance(message := json.loads(file.readline(_MAX_LINE_BYTES)), dict):
            return message
    return {}


def _is_open(link: socket.socket | None) -> bool:
    """A node that is started again while node 0 waits takes its own place."""
    if link is None:
        return False
    link.setblocking(False)
    try:
        return bool(link.recv(1, socket.MSG_PEEK))
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _interface_of(address: str) -> str:
    import psutil

    address = address.removeprefix("::ffff:")
    holders = (name for name, held in psutil.net_if_addrs().items() if any(one.address == address for one in held))
    return next(holders, "lo")  # which lists only the first of its addresses
