#!/usr/bin/env python3
"""Serve a chat from the gateway, render and CPU worker images together, and report their sizes.

Run it as root after `make images ENGINE=buildah`, with the same REGISTRY and TAG. Its argument, if any, is the model.
The containers share the host's network and process ids, and listen on loopback.
"""

import contextlib
import http.client
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_SERVICES = {"render": "render", "worker-cpu": "worker", "gateway": "gateway"}
_SLIM = {"gateway": 600, "render": 850}
"""The images without torch, and their limits in MB. Render has FFmpeg, for video and audio."""
_USER = "10001"
_START_TIMEOUT_S = 900


def _output(*command: str | Path, **options: Any) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def _require(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {fault}")


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _ask(port: int, path: str, body: object = None) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        try:
            content = json.dumps(body) if body else None
            connection.request("POST" if body else "GET", path, content, {"Content-Type": "application/json"})
        except ConnectionRefusedError:
            return 0, b""
        response = connection.getresponse()
        return response.status, response.read()


def _hub_access() -> list[str]:
    """The host's way to the hub: its settings, and the authorities that it trusts."""
    names = [name for name in os.environ if name in ("HF_ENDPOINT", "HF_TOKEN") or name.startswith("HF_HUB_")]
    flags = [f"--env={name}={os.environ[name]}" for name in names if name not in ("HF_HUB_CACHE", "HF_HUB_OFFLINE")]
    if authorities := ssl.get_default_verify_paths().cafile:
        flags.append(f"--volume={os.path.realpath(authorities)}:/etc/ssl/certs/ca-certificates.crt:ro")
    return flags


class Container:
    def __init__(self, image: str, stack: contextlib.ExitStack) -> None:
        self.image, self._stack = image, stack
        name = _output(Path(__file__).with_name("images"), "names", env=os.environ | {"IMAGES": image})
        self._id = _output("buildah", "from", "--pull-never", name)
        stack.callback(_output, "buildah", "rm", self._id)
        self._root = Path(_output("buildah", "mount", self._id))
        self.config = json.loads(_output("buildah", "inspect", self._id))["OCIv1"]["config"]
        self.size_bytes = int(_output("du", "--summarize", "--bytes", self._root).split()[0])

    def _command(self, *words: str) -> list[str]:
        return ["buildah", "run", "--isolation=chroot", "--env=TERCET_HOST=127.0.0.1", *_hub_access(), self._id, *words]

    def _files(self) -> set[str]:
        return set(_output("find", self._root, "-not", "-type", "d", "-printf", "/%P %T@\n").splitlines())

    def has(self, module: str) -> bool:
        program = f"import importlib.util; print(bool(importlib.util.find_spec({module!r})))"
        return _output(*self._command("python", "-c", program)) == "True"

    def start(self, *arguments: object) -> None:
        self._before = self._files()
        words = [*self.config["Entrypoint"], *self.config["Cmd"], *map(str, arguments)]
        self.process = subprocess.Popen(
            self._command("sh", "-c", 'echo $$ >/tmp/pid && exec "$@"', "sh", *words), stdin=subprocess.DEVNULL
        )
        self._stack.callback(self.stop, signal.SIGKILL)

    @property
    def _pid(self) -> int:
        return int((self._root / "tmp/pid").read_text())

    def user_and_group_ids(self) -> set[str]:
        lines = Path(f"/proc/{self._pid}/status").read_text().splitlines()
        return {word for line in lines if line.startswith(("Uid:", "Gid:")) for word in line.split()[1:]}

    def stop(self, how: signal.Signals) -> int:
        if self.process.poll() is None:
            try:
                os.kill(self._pid, how)
            except (OSError, ValueError):  # it has not started yet, or has just ended
                self.process.kill()
        return self.process.wait(60)

    def written(self) -> list[str]:
        return sorted(line.rpartition(" ")[0] for line in self._files() ^ self._before)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with contextlib.ExitStack() as stack:
        render, worker, gateway = containers = [Container(image, stack) for image in _SERVICES]
        for container in containers:
            image, config = container.image, container.config
            _require([*config["Entrypoint"], *config["Cmd"]] == ["tercet", _SERVICES[image]], f"{image} runs {config}")
            _require(container.has("torch") != (image in _SLIM), f"only workers should have torch; see {image}")
            if limit := _SLIM.get(image):
                _require(container.size_bytes < limit * 1e6, f"{image} is {limit} MB or more")

        port, render_port, worker_port = _free_ports(3)
        render.start(model, "--port", render_port)
        worker.start(model, "--port", worker_port, "--kernels", "cpu", "--kv-cache-memory-bytes", "256M")
        gateway.start("--port", port, "--render", f"127.0.0.1:{render_port}", "--workers", f"127.0.0.1:{worker_port}")
        deadline = time.monotonic() + _START_TIMEOUT_S
        while _ask(port, "/health")[0] != 200:
            _require(time.monotonic() < deadline, "the gateway never became healthy")
            for container in containers:
                _require(container.process.poll() is None, f"{container.image} ended")
            time.sleep(1)

        messages = [{"role": "user", "content": "What is the capital of France?"}]
        status, body = _ask(port, "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 32})
        _require(status == 200 and b"Paris" in body, f"the answer was {status} {body!r}")
        print("Answer:", json.loads(body)["choices"][0]["message"]["content"])

        for container in reversed(containers):
            image = container.image
            _require(container.user_and_group_ids() == {_USER}, f"{image} does not run as {_USER}:{_USER}")
            _require(container.stop(signal.SIGTERM) == 0, f"{image} did not stop cleanly")
            written = container.written()
            strays = [path for path in written if not path.startswith(("/cache/", "/tmp/"))]
            _require(not strays, f"{image} wrote {strays}")
            places = sorted({"/".join(path.split("/")[:3]) for path in written} - {"/tmp/pid"})
            print(f"{image}: {container.size_bytes / 1e6:,.0f} MB; wrote to {', '.join(places) or 'nothing'}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
