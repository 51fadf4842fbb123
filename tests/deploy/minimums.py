"""`make check-minimums` runs this with the oldest libraries that the package allows. It is no part of `make test`."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

from tests.support.processes import Redis, serve

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize("package", ["tercet", "tercet_gateway", "tercet_render", "tercet_worker"])
def test_every_module_imports(package):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def test_a_chat_and_an_embedding_are_served(tmp_path):
    with Redis(tmp_path) as redis, serve(tmp_path, EMBEDDER, "--redis-url", redis.url) as server:
        reply = server.ready().chat("What is the capital of France?", temperature=0, max_tokens=20)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        reply = server.chat("Is the sky blue?", structured_outputs={"choice": ["yes", "no"]})
        assert reply["choices"][0]["message"]["content"] in ("yes", "no")
        assert len(server.post("/v1/embeddings", input="tea")["data"][0]["embedding"]) == 384
        assert server.metric("tercet:redis_up") == 1
        assert [server.http.get(path).status_code for path in ("/", "/docs", "/openapi.json")] == [200] * 3
        for command in (["chat", "-q", "Hi", "--max-tokens", "2"], ["status"], ["bench", "--help"]):
            subprocess.run([sys.executable, "-m", "tercet", *command, "--url", server.url], check=True)
        assert "Traceback" not in server.log, server.log
