"""The Compose files, as Compose itself reads them. Their services run as processes, which needs no engine."""

import contextlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import httpx
import pytest

from tercet import __version__
from tercet.cli import main
from tercet.runtime.errors import StartupError
from tests.support.models import save_quick_chat_model
from tests.support.processes import Process, eventually, free_port

ROOT = Path(__file__).parents[2]


def read(folder, *overrides, **variables):
    files = [word for name in ("compose.yaml", *overrides) for word in ("-f", f"deploy/docker/{name}")]
    command = ["docker-compose", *files, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "deploy/docker", tmp_path / "deploy/docker", ignore=shutil.ignore_patterns(".env"))
    return tmp_path


@pytest.fixture
def compose(checkout):
    """The services, after the manual's command has made the secrets."""
    (command,) = re.findall(r"^printf .*\.env$", (ROOT / "docs/containers.md").read_text(), re.MULTILINE)
    subprocess.run(command, shell=True, cwd=checkout, check=True)

    def services(*overrides, **variables):
        done = read(checkout, *overrides, **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["services"]

    return services


def environment_of(service):
    return {name: value for name, value in service["environment"].items() if value is not None}


def settings_of(service):
    with mock.patch.dict(os.environ, environment_of(service), clear=True):
        return main.parse(service["command"])[1]


@pytest.mark.parametrize("variables", [{}, {"TERCET_API_KEY": "", "TERCET_GRPC_TOKEN": ""}])
def test_without_secrets_nothing_starts(checkout, variables):
    done = read(checkout, **variables)
    assert done.returncode != 0
    assert "deploy/docker/.env" in done.stderr


def test_with_a_token_but_no_key_the_gateway_does_not_start(checkout):
    done = read(checkout, TERCET_GRPC_TOKEN="q81Lmz0p3Vtw")
    with pytest.raises(StartupError, match="TERCET_API_KEY is empty"):
        settings_of(json.loads(done.stdout)["services"]["gateway"])


def test_vllms_key_reaches_the_gateway(checkout):
    done = read(checkout, VLLM_API_KEY="Xk29fj3kdlq0", TERCET_GRPC_TOKEN="q81Lmz0p3Vtw")
    assert settings_of(json.loads(done.stdout)["services"]["gateway"]).api_key == ["Xk29fj3kdlq0"]


@pytest.mark.parametrize(("overrides", "worker_image"), [([], "worker-cpu"), (["compose.gpu.yaml"], "worker-cuda")])
def test_the_commands_parse_and_find_each_other(compose, overrides, worker_image):
    services = compose(*overrides)
    settings = {name: settings_of(service) for name, service in services.items()}
    gateway, render, worker = settings["gateway"], settings["render"], settings["worker"]
    assert (gateway.render, gateway.workers) == ([f"render:{render.port}"], [f"worker:{worker.port}"])
    assert render.model == worker.model == "HuggingFaceTB/SmolLM2-360M-Instruct"
    assert gateway.grpc_token == render.grpc_token == worker.grpc_token != gateway.api_key[0]
    published = [(name, port) for name, service in services.items() for port in service.get("ports", ())]
    assert [(name, port["host_ip"], port["published"], port["target"]) for name, port in published] == [
        ("gateway", "127.0.0.1", "8000", gateway.port)
    ]
    for name, service in services.items():
        image = worker_image if name == "worker" else name
        assert service["command"][0] == name
        assert service["build"]["args"] == {"IMAGE": image}
        assert service["image"] == f"localhost/tercet-{image}:{__version__}"
        assert int(service["stop_grace_period"].removesuffix("s")) > settings[name].shutdown_timeout


def test_the_services_serve_a_chat_to_the_key_alone(compose, checkout):
    services = compose(MODEL=str(save_quick_chat_model(checkout / "model")))
    ports = {name: free_port() for name in services}
    with contextlib.ExitStack() as stack:
        for name, service in services.items():
            words = [re.sub(r"(\w+):50051", lambda at: f"127.0.0.1:{ports[at[1]]}", w) for w in service["command"]]
            variables = environment_of(service) | {"TERCET_PORT": str(ports[name]), "TERCET_HTTP_PORT": ""}
            process = Process([sys.executable, "-m", "tercet", *words], checkout, ports[name], variables)
            stack.enter_context(process).wait_for(" is on ")
        client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{ports['gateway']}", trust_env=False))
        eventually(lambda: client.get("/health").status_code == 200)
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}
        assert client.post("/v1/chat/completions", json=chat).status_code == 401
        client.headers["Authorization"] = f"Bearer {services['gateway']['environment']['TERCET_API_KEY']}"
        assert client.post("/v1/chat/completions", json=chat, timeout=60).json()["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(("name", "variable"), [("gateway", "TERCET_PORT"), ("worker", "TERCET_HTTP_PORT")])
def test_the_compose_health_check_passes_only_a_ready_service(compose, name, variable):
    statuses = [503, 200]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0) if self.path == "/health" else 404)
            self.end_headers()

    service = compose()[name]
    assert variable in service["environment"]
    _, _, *arguments = service["healthcheck"]["test"]
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        variables = {key: value for key, value in service["environment"].items() if value}
        variables[variable] = str(server.server_port)
        codes = [subprocess.run([sys.executable, *arguments], env=variables).returncode for _ in range(2)]
        server.shutdown()
    assert codes == [1, 0]
