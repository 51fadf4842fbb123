"""How nodes join and watch each other, on loopback and with no ranks."""

import asyncio
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet.model.config import ModelConfig
from tercet.runtime import lifecycle
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import WorkerServerSettings
from tercet.runtime.transport.health import Health
from tercet_worker.executor import node_links, nodes
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.main import engine_config
from tests.support.models import save_tiny_llama
from tests.support.processes import eventually, free_port


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tiny_llama(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def node(model):
    port = free_port()

    def make(rank, count=2, folder=model, **flags):
        flags = {"distributed_timeout_seconds": 60, "nnodes": count, "pipeline_parallel_size": count} | flags
        settings = WorkerServerSettings(model=str(folder), node_rank=rank, master_port=port, **flags)
        found = ModelConfig.from_folder(folder, hf_overrides=settings.hf_overrides)
        return settings, engine_config(settings, found)

    return make


def refusals(*members):
    with ThreadPoolExecutor(len(members)) as threads:
        errors = [joined.exception() for joined in [threads.submit(nodes.join, *member) for member in members]]
    assert all(isinstance(error, StartupError) for error in errors), errors
    return set(map(str, errors))


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ({"block_size": 64}, "--block-size is 32 on node 0 and 64 on node 1"),
        ({"quantization": "int8"}, '--quantization is null on node 0 and "int8" on node 1'),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, "the digest of config.json"),
    ],
)
def test_nodes_with_other_flags_refuse_each_other(node, flags, difference):
    [reason] = refusals(node(0), node(1, **flags))
    assert difference in reason


def test_nodes_with_other_weights_refuse_each_other(node, model, tmp_path):
    save_tiny_llama(tmp_path, seed=1)
    shutil.copy(model / "config.json", tmp_path)
    [reason] = refusals(node(0), node(1, folder=tmp_path))
    assert "the digest of the weights" in reason


def test_nodes_of_other_versions_refuse_each_other(node, monkeypatch):
    describe = nodes._describe
    monkeypatch.setattr(nodes, "_describe", lambda config: describe(config) | {"Tercet's version": config.node_rank})
    assert refusals(node(0), node(1)) == {
        "The nodes differ: Tercet's version is 0 on node 0 and 1 on node 1; make them the same."
    }


def test_two_nodes_of_one_rank_are_refused(node):
    assert refusals(node(0, 3), node(1, 3), node(1, 3)) == {"Two nodes have --node-rank 1; give each its own."}


@pytest.mark.parametrize(("rank", "reason"), [(0, "Nodes 1, 2 did not join at"), (1, "Node 0 did not answer at")])
def test_nodes_that_never_come_are_named(node, rank, reason):
    with pytest.raises(StartupError, match=rf"{reason} 127.0.0.1:\d+ within 0.1 s"):
        nodes.join(*node(rank, 3, distributed_timeout_seconds=0.1))


def test_a_client_with_the_wrong_port_does_not_stop_a_start(node):
    def knock():
        with socket.socket() as client:
            if connected := client.connect_ex(("127.0.0.1", leader[0].master_port)) == 0:
                client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            return connected

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(nodes.join, *(leader := node(0)))
        eventually(knock)
        joined = nodes.join(*node(1, num_threads=3))
    with waiting.result().listener as listener, waiting.result().links[1], joined.links[0]:
        assert listener.getsockname() == joined.network[:2] == waiting.result().network[:2]
        assert joined.network.interface == "lo"


@pytest.mark.parametrize(
    ("last_words", "failure"),
    [
        ({"within_s": 0.5, "draining": False}, "Node 1 has been silent for 0.5 s."),
        ({"stopped": "It has no GPU."}, "Node 1 has stopped: It has no GPU."),
    ],
)
async def test_a_node_that_freezes_or_fails_ends_the_others(node, last_words, failure):
    settings, config = node(0)
    (ours, theirs), engine, shutdown = socket.socketpair(), EngineClient(config), lifecycle.Shutdown(settings)
    with ours, theirs:
        theirs.sendall(nodes.encode(**last_words))
        async with node_links.keep(nodes.Nodes({1: ours}), settings, engine, Health(), shutdown), asyncio.timeout(30):
            await engine.dead.wait()
        assert str(engine.ready.exception()) == failure
        assert theirs.recv(1 << 16).endswith(nodes.encode(stopped=failure))
