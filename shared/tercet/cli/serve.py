"""The `tercet serve` command: which services to run for its models, and how they divide the machine."""

import asyncio
import contextlib
import json
import logging
import os
import re
import secrets
import shlex
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from tercet.cli import cores
from tercet.cli.per_model import per_model_flags, prefix_errors, settings_per_model
from tercet.cli.supervisor import ChildProcess, supervise
from tercet.cli.terminal import DEFAULT_URL
from tercet.model import checkpoint
from tercet.model.config import ModelConfig
from tercet.model.fetch import fetch_draft, fetch_lora_modules, fetch_weights, hub_commit
from tercet.runtime import lifecycle, resources
from tercet.runtime.errors import StartupError
from tercet.runtime.lifecycle import host_port
from tercet.runtime.settings import HttpSettings, RenderSettings, ServeSettings, ServiceSettings, WorkerSettings

_log = logging.getLogger(__name__)
_LOOPBACK = "127.0.0.1"
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""The files are on disk before a child starts, and staying offline keeps a restarted one on the others' revision."""
_MIN_WEIGHT = 0.1
"""A small model still needs room for a step, so it counts as at least this fraction of the largest on its device."""
_QUESTION = "Why is the sky blue?"


class _WorkerResources(NamedTuple):
    settings: dict[str, Any]
    environment: dict[str, str]


def run(settings: ServeSettings, job: Callable[[], Awaitable[None]] | None = None) -> None:
    """With a `job`, the server announces nothing, keeps no usage, and stops when that is done."""
    if settings.node_rank:
        _run_headless(settings)
        return
    settings = settings.model_copy(update={"usage_file": "off" if job else _usage_file(settings)})
    per_model = settings_per_model(settings)
    with contextlib.ExitStack() as taken:
        # All held at once so that they differ. The gateway's is tried now, before a long download rather than after.
        addresses = [(settings.host, settings.port)] + [(_LOOPBACK, 0)] * sum(1 + len(_roles(one)) for one in per_model)
        _, *ports = (taken.enter_context(lifecycle.listen(*address)).getsockname()[1] for address in addresses)
        models = [_fetch(one, len(per_model)) for one in per_model]
    settings, (gateway, renders, workers) = per_model[0], _plan(per_model, models, iter(ports))
    if resources.cores() <= 2:  # a worker takes longer to start than the other two in turn, so leave it a core
        for render in renders:
            render.wait_for_turn = lambda: _until(lambda: _is_listening(_local_host(settings), settings.port))

    async def until_ready() -> None:
        started = time.monotonic()
        await _until(lambda: _is_ready(settings, models, workers))
        if not job:
            print(_banner(local_url(settings), settings, models, time.monotonic() - started), flush=True)

    asyncio.run(supervise(gateway, [*workers, *renders], settings, until_ready, job))


def _usage_file(settings: ServeSettings) -> str | None:
    """By default one for each port, so that servers side by side keep their tenants apart."""
    if settings.usage_file or settings.redis_url:
        return settings.usage_file
    state = os.environ.get("XDG_STATE_HOME", "")
    folder = Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "tercet")
    path = folder / f"usage-{settings.port}.sqlite3"
    with contextlib.suppress(OSError):
        if folder.is_absolute():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) or path.exists():
                return str(path)
    _log.warning("Cannot write to %s, so usage and budgets start afresh at a restart; give --usage-file", folder)
    return "off"


def _run_headless(settings: ServeSettings) -> None:
    """A node after the first runs a worker and nothing else."""
    port = lifecycle.free_port()
    values = settings.model_dump(mode="json", include=set(WorkerSettings.model_fields))
    worker = ChildProcess("worker", values | {"host": _LOOPBACK, "port": port, "http_port": port}, {})
    asyncio.run(supervise(worker, [], settings, lambda: _until(lambda: _is_healthy(_LOOPBACK, port))))


def _fetch(settings: ServeSettings, num_models: int) -> ModelConfig:
    with prefix_errors(settings.model, num_models):
        _require_example_template(settings.chat_template or "")
        _log.info("Fetching %s", settings.model)
        fetch_lora_modules(settings)
        fetch_draft(settings)
        return fetch_weights(settings)


def _require_example_template(template: str) -> None:
    """vLLM's recipes name files in its own tree. Render would miss one too, but only after the weights' download."""
    if re.fullmatch(r"(\./|/vllm-workspace/)?examples/[\w./-]+", template) and not Path(template).exists():
        advice = "copy it from vLLM's repository, or drop the flag to use the model's own template"
        raise StartupError(f"--chat-template names {template}, which is not here; {advice}.")


def _plan(
    per_model: list[ServeSettings], models: list[ModelConfig], ports: Iterator[int]
) -> tuple[ChildProcess, list[ChildProcess], list[ChildProcess]]:
    """The gateway, the render services and the workers."""
    # Only the children know the token, and nothing in the environment gives them side ports or TLS.
    private = dict.fromkeys(["http_port", "grpc_certfile", "grpc_keyfile", "grpc_ca_file", "grpc_server_name"])
    private["grpc_token"] = per_model[0].grpc_token or secrets.token_urlsafe()

    def values(one: ServeSettings, kind: type[ServiceSettings], **own: Any) -> dict[str, Any]:
        return one.model_dump(mode="json", include=set(kind.model_fields)) | private | own

    sizes = list(map(_weight_bytes, per_model, models))
    allocations, renders, workers = iter(divide_machine(per_model, sizes)), [], []
    for one, model in zip(per_model, models, strict=True):
        renders.append(ChildProcess("render", values(one, RenderSettings, host=_LOOPBACK, port=next(ports)), _OFFLINE))
        for role in _roles(one):
            overrides, environment = next(allocations)
            overrides["role"] = role
            if not (one.allow_runtime_lora_updating and one.lora_dir):
                environment |= _OFFLINE
            elif commit := hub_commit(model.folder):  # it needs the hub for adapters, so it is told the commit
                overrides["revision"] = commit
            worker = values(one, WorkerSettings, host=_LOOPBACK, port=next(ports), **overrides)
            workers.append(ChildProcess("worker", worker, environment))
    addresses = {
        flag: [host_port(_LOOPBACK, child.port) for child in group]
        for flag, group in (("render", renders), ("workers", workers))
    }
    names = [name for one in per_model for name in one.names]
    gateway = ChildProcess("gateway", values(per_model[0], HttpSettings, **addresses, expected_models=names), {})
    return gateway, renders, workers


def _roles(settings: ServeSettings) -> list[str]:
    """Of a model's workers."""
    if settings.role != "both":
        raise StartupError("--role is for `tercet worker`; give `tercet serve` --num-prefill-workers.")
    prefill = ["prefill"] * settings.num_prefill_workers
    return ["decode" if prefill else "both"] * settings.num_workers + prefill


def _weight_bytes(settings: ServeSettings, model: ModelConfig) -> int:
    paths = [] if settings.load_format == "dummy" else checkpoint.weight_files(model.folder, model.hf_config)
    return sum(path.stat().st_size for path in paths)


def divide_machine(per_model: Sequence[ServeSettings], sizes: Sequence[int]) -> list[_WorkerResources]:
    """For every worker of every model, given the sizes of their checkpoints.

    Workers get GPUs of their own, and share one by size where they must. A model's workers divide the cores, but
    models do not: idle threads sleep, so each may use what the others leave.
    """
    workers = [(one, size) for one, size in zip(per_model, sizes, strict=True) for _ in _roles(one)]
    gpus = resources.gpus() if len(workers) > 1 else []
    devices, first = [], 0
    for one, _ in workers:
        ranks = (one.tensor_parallel_size or 1) * one.pipeline_parallel_size // one.nnodes
        ranks = ranks if one.kernels != "cpu" and ranks <= len(gpus) else 0
        first = first if first + ranks <= len(gpus) else 0
        devices.append(gpus[first : first + ranks])
        first += ranks

    def memory_fraction(size: int, own: list[str]) -> float:
        beside = [other for (_, other), its in zip(workers, devices, strict=True) if its == own or set(its) & set(own)]
        least = max(1, _MIN_WEIGHT * max(beside))
        return max(size, least) / sum(max(other, least) for other in beside)

    allocations, indices = [], [index for one in per_model for index in range(len(_roles(one)))]
    for (one, size), own, index in zip(workers, devices, indices, strict=True):
        stated = "gpu_memory_utilization" in per_model_flags(one, one.model)
        overrides = {
            **cores.worker_flags(one, index, len(_roles(one)), gpus.index(own[0]) if own else None),
            "gpu_memory_utilization": one.gpu_memory_utilization * (1 if stated else memory_fraction(size, own)),
        }
        allocations.append(_WorkerResources(overrides, {"CUDA_VISIBLE_DEVICES": ",".join(own)} if own else {}))
    return allocations


def local_url(settings: ServeSettings) -> str:
    return f"{'https' if settings.ssl_certfile else 'http'}://{host_port(_local_host(settings), settings.port)}"


def _local_host(settings: ServeSettings) -> str:
    return {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(settings.host, settings.host)


def _is_ready(settings: ServeSettings, models: list[ModelConfig], workers: list[ChildProcess]) -> bool:
    # One worker makes a model healthy. Each listens once it is warm.
    if not all(_is_listening(_LOOPBACK, worker.port) for worker in workers):
        return False
    paths = (f"/health?{urlencode({'model': model.served_names[0]})}" for model in models)
    host, tls = _local_host(settings), bool(settings.ssl_certfile)
    return all(_is_healthy(host, settings.port, path, tls=tls) for path in paths)


async def _until(is_ready: Callable[[], bool]) -> None:
    while True:
        with contextlib.suppress(OSError, HTTPException):
            if await asyncio.to_thread(is_ready):
                return
        await asyncio.sleep(0.05)


def _is_listening(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False


def _is_healthy(host: str, port: int, path: str = "/health", *, tls: bool = False) -> bool:
    """httpx would take a tenth of a second to import, before any child could start."""
    connection = HTTPConnection(host, port, timeout=2)
    if tls:  # the certificate is for the server's public name, so it cannot be verified from here
        connection = HTTPSConnection(host, port, timeout=2, context=ssl._create_unverified_context())
    with contextlib.closing(connection):
        connection.request("GET", path)
        return connection.getresponse().status == 200


def _banner(url: str, settings: ServeSettings, models: list[ModelConfig], elapsed_s: float) -> str:
    names = ", ".join(model.served_names[0] for model in models)
    needs_key = bool(settings.api_key or settings.tenants_file)
    chat = {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 100}
    route, body = ("/pooling", {"input": _QUESTION}) if models[0].pooling else ("/v1/chat/completions", chat)
    headers = "-H 'Content-Type: application/json'" + (' -H "Authorization: Bearer $API_KEY"' if needs_key else "")
    commands = [f"curl {url}{route} {headers} -d {shlex.quote(json.dumps(body))}"]
    if not all(model.pooling for model in models):
        words = [*_program(), "chat", *(() if url == DEFAULT_URL else ("--url", url))]
        commands.append(shlex.join(words) + (' --api-key "$API_KEY"' if needs_key else ""))
    playground = "" if settings.disable_playground else f"The playground is at {url}/\n"
    return (
        f"\nTercet is serving {names} at {url}/v1 (ready in {elapsed_s:.1f} s). Try:\n\n"
        + "".join(f"  {command}\n\n" for command in commands)
        + f"{playground}Ctrl-C stops it.\n"
    )


def _program() -> list[str]:
    """By its whole path, since another terminal is unlikely to have this environment on its PATH."""
    script = Path(sys.argv[0])
    return [str(script.absolute())] if script.name == "tercet" else [sys.executable, "-m", "tercet"]
