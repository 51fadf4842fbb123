"""The child processes that serve a model, and the gateway in front of them."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tercet.cli.serve.machine import divide_machine, num_gpus
from tercet.cli.serve.per_model import prefix_errors, roles
from tercet.cli.serve.probes import is_listening
from tercet.cli.serve.supervisor import ChildProcess
from tercet.model import checkpoint
from tercet.model.config import ModelConfig
from tercet.model.fetch import fetch_draft, fetch_lora_modules, fetch_weights, hub_commit
from tercet.runtime import resources
from tercet.runtime.errors import StartupError
from tercet.runtime.lifecycle import SUPERVISOR_PORT, host_port
from tercet.runtime.settings import HttpSettings, RenderSettings, ServeSettings, ServiceSettings, WorkerSettings

_log = logging.getLogger(__name__)
LOOPBACK = "127.0.0.1"
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""The files are on disk before a child starts, and staying offline keeps a restarted one on the others' revision."""
_UNSET = dict.fromkeys(["http_port", "grpc_certfile", "grpc_keyfile", "grpc_ca_file", "grpc_server_name"])
"""Nothing in the environment gives the children side ports or TLS."""


class ModelServices(NamedTuple):
    settings: ServeSettings
    model: ModelConfig
    render: ChildProcess
    workers: list[ChildProcess]
    assigned_gpus: list[str]

    @property
    def children(self) -> list[ChildProcess]:
        return [*self.workers, self.render]

    def gpus(self) -> list[str]:
        """A lone worker is assigned none, and takes the first that it sees."""
        return self.assigned_gpus or resources.gpus()[: num_gpus(self.settings)]

    def are_warm(self) -> bool:
        """A worker listens once it is."""
        return all(is_listening(LOOPBACK, worker.port) for worker in self.workers)


def num_ports(settings: ServeSettings) -> int:
    return 1 + len(roles(settings))


def fetch(settings: ServeSettings, num_models: int = 1) -> ModelConfig:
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


def plan(
    per_model: Sequence[ServeSettings],
    models: Sequence[ModelConfig],
    ports: Iterator[int],
    busy_gpus: Collection[str] = (),
) -> list[ModelServices]:
    allocations, planned = iter(divide_machine(per_model, list(map(_weight_bytes, per_model, models)), busy_gpus)), []
    for one, model in zip(per_model, models, strict=True):
        render = ChildProcess("render", _values(one, RenderSettings, host=LOOPBACK, port=next(ports)), _OFFLINE)
        planned.append(services := ModelServices(one, model, render, [], []))
        for role in roles(one):
            overrides, environment = next(allocations)
            overrides["role"] = role
            if not (one.allow_runtime_lora_updating and one.lora_dir):
                environment |= _OFFLINE
            elif commit := hub_commit(model.folder):  # it needs the hub for adapters, so it is told the commit
                overrides["revision"] = commit
            worker = _values(one, WorkerSettings, host=LOOPBACK, port=next(ports), **overrides)
            services.workers.append(ChildProcess("worker", worker, environment))
            services.assigned_gpus.extend(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    return planned


def addresses(models: Collection[ModelServices]) -> dict[str, list[str]]:
    """As a gateway's flags."""
    return {
        "render": [host_port(LOOPBACK, one.render.port) for one in models],
        "workers": [host_port(LOOPBACK, worker.port) for one in models for worker in one.workers],
    }


def gateway(settings: ServeSettings, models: Collection[ModelServices], supervisor_port: int | None) -> ChildProcess:
    """With a port, it learns of the models there."""
    if supervisor_port:
        return ChildProcess("gateway", _values(settings, HttpSettings), {SUPERVISOR_PORT: str(supervisor_port)})
    names = [name for one in models for name in one.settings.names]
    return ChildProcess("gateway", _values(settings, HttpSettings, **addresses(models), expected_models=names), {})


def _values(settings: ServeSettings, kind: type[ServiceSettings], **own: Any) -> dict[str, Any]:
    return settings.model_dump(mode="json", include=set(kind.model_fields)) | _UNSET | own


def _weight_bytes(settings: ServeSettings, model: ModelConfig) -> int:
    paths = [] if settings.load_format == "dummy" else checkpoint.weight_files(model.folder, model.hf_config)
    return sum(path.stat().st_size for path in paths)
