"""The ranks that a worker chooses and where it puts them, on folders in the shapes of real machines."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tercet.cli import main
from tercet.model.config import ModelConfig
from tercet.runtime import numa, resources
from tercet.runtime.errors import StartupError
from tercet_worker.distributed import binding, placement
from tercet_worker.loading import rank_count
from tercet_worker.main import engine_config
from tests.support.models import save_tiny_llama
from tests.support.numa import FOUR_CLUSTERS, TWO_SOCKETS, pretend

SOCKET_0, SOCKET_1 = ("0-7,16-23", 8, ()), ("8-15,24-31", 8, ())
BOTH = "0-31", 16, (0, 1)
LAYER_BYTES = 4 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_llama(folder, hidden_size=64, intermediate_size=96, num_attention_heads=8, num_key_value_heads=4)
    return folder


@pytest.fixture
def place(tmp_path, monkeypatch, caplog, tiny):
    """The check of the model runs in this process, and a layer is large enough for four ranks."""
    monkeypatch.setattr(placement, "_LAYER_BYTES_PER_RANK", LAYER_BYTES // 4)
    monkeypatch.setattr(
        placement, "_check_model", lambda *both: rank_count.choose(*both, placement._LAYER_BYTES_PER_RANK)
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(resources, "memory_bytes", lambda: 64 << 30)
    caplog.set_level(logging.INFO)

    def run(shape, line="", gpus="", **overrides):
        pretend(monkeypatch, tmp_path, **shape)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
        settings = main.parse(["worker", str(tiny), *line.split()])[1]
        model = ModelConfig.from_folder(tiny, hf_overrides=overrides, convert=settings.convert)
        return placement.place(settings, engine_config(settings, model))

    return run


def summary(config):
    return config.tensor_parallel_size, [(numa.format_list(cpus), *rest) for cpus, *rest in config.placements]


@pytest.mark.parametrize(
    ("shape", "line", "size", "expected"),
    [
        ({"nodes": {0: range(16)}}, "", 1, []),
        ({"nodes": {0: range(16)}}, "-tp 2", 2, []),
        (TWO_SOCKETS, "", 2, [SOCKET_0, SOCKET_1]),
        (TWO_SOCKETS, "--no-numa-bind", 1, []),
        (TWO_SOCKETS | {"policy": "interleave:0-1"}, "", 1, []),
        (TWO_SOCKETS | {"quota": 4}, "", 1, []),
        (TWO_SOCKETS, "--num-threads 8", 1, []),
        (TWO_SOCKETS | {"quota": 12}, "", 2, [("0-7,16-23", 6, ()), ("8-15,24-31", 6, ())]),
        (TWO_SOCKETS, "--num-threads 32", 2, [("0-7,16-23", 16, ()), ("8-15,24-31", 16, ())]),
        (TWO_SOCKETS | {"affinity": range(2, 16)}, "", 2, [("2-7", 6, ()), ("8-15", 8, ())]),
        (TWO_SOCKETS | {"affinity": range(10)}, "", 1, [("0-9", 10, (0, 1))]),
        (TWO_SOCKETS, "-tp 1", 1, [BOTH]),
        (TWO_SOCKETS, "-pp 2", 1, [BOTH, BOTH]),
        (TWO_SOCKETS, "-pp 2 --nnodes 2 --node-rank 1", 1, [BOTH]),
        (TWO_SOCKETS, "-pp 2 -tp 2", 2, [SOCKET_0, SOCKET_1] * 2),
        (TWO_SOCKETS | {"quota": 4}, "-tp 2", 2, [("0-7,16-23", 2, ()), ("8-15,24-31", 2, ())]),
        (FOUR_CLUSTERS, "", 4, [(f"{n},{n + 4},{n + 8},{n + 12}", 4, ()) for n in (0, 2, 1, 3)]),
        (TWO_SOCKETS, "--numa-bind-nodes 1 0", 1, [SOCKET_1]),
        (TWO_SOCKETS, "-pp 2 --numa-bind-nodes 1 0", 1, [SOCKET_1, SOCKET_0]),
        (TWO_SOCKETS, "-tp 2 --numa-bind-nodes 0 0", 2, [("0-7,16-23", 4, ())] * 2),
        (TWO_SOCKETS, "-tp 2 --numa-bind-cpus 0-1,16 7-9", 2, [("0-1,16", 2, ()), ("7-9", 3, (0, 1))]),
        ({"nodes": {0: range(4), 2: []}}, "--numa-bind-cpus 0-2 --numa-bind-nodes 2", 1, [("0-2", 3, (2,))]),
    ],
)
def test_ranks_suit_the_machine_and_the_flags(place, shape, line, size, expected):
    assert summary(place(shape, line)) == (size, expected)


def test_ranks_on_gpus_are_bound_only_as_listed(place):
    assert summary(place(TWO_SOCKETS, gpus="0,1")) == (1, [])
    assert summary(place(TWO_SOCKETS, "-tp 2 --numa-bind-nodes 0 1", gpus="0,1")) == (2, [SOCKET_0, SOCKET_1])
    assert summary(place(TWO_SOCKETS, "--kernels cpu", gpus="0,1")) == (2, [SOCKET_0, SOCKET_1])


@pytest.mark.parametrize(
    ("line", "overrides", "said"),
    [
        ("", {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 16}, "does not divide among 2"),
        ("", {"num_key_value_heads": 1}, "copies of the cache"),
        ("", {"model_type": "olmo"}, "through transformers"),
        ("", {"num_hidden_layers": 30}, "too small"),
        ("-q int4", {}, "too small"),
        ("--gpu-memory-utilization 0.14", {}, "too little memory"),
        ("--convert embed", {}, "pools"),
        ("-sc.method mtp", {}, "draft"),
        ("--role decode", {}, "shares blocks"),
        ("--kv-cache-dir blocks", {}, "shares blocks"),
        ("--kernels reference", {}, "--kernels reference"),
        ("--load-format dummy", {}, "random"),
    ],
)
def test_one_rank_with_interleaved_memory_where_more_would_fail_or_harm(place, caplog, line, overrides, said):
    assert summary(place(TWO_SOCKETS, line, **overrides)) == (1, [BOTH])
    assert "On 2 NUMA nodes, this worker runs one rank, since" in caplog.text
    assert said in caplog.text


def test_fewer_ranks_than_nodes_take_a_socket_each(place, caplog):
    expected = [("0,2,4,6,8,10,12,14", 8, (0, 2)), ("1,3,5,7,9,11,13,15", 8, (1, 3))]
    assert summary(place(FOUR_CLUSTERS, num_key_value_heads=2)) == (2, expected)
    assert "runs 2 tensor-parallel ranks, since 4 would hold copies" in caplog.text


def test_chosen_ranks_divide_a_cache_of_a_given_size(place):
    assert place(TWO_SOCKETS, "--kv-cache-memory-bytes 1000").kv_cache_memory_bytes == 500
    assert place(TWO_SOCKETS, "--kv-cache-memory-bytes 1000 -tp 2").kv_cache_memory_bytes == 1000


def test_a_check_that_fails_leaves_one_rank(place, monkeypatch):
    config = place(TWO_SOCKETS)
    monkeypatch.undo()
    monkeypatch.setattr(placement, "_CHECK", ("-S", "-c", "raise SystemExit(1)"))
    assert placement._check_model(config, [2])[0] == 1


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--numa-bind-nodes 2", "names node 2, and this process can use only 0-1"),
        ("--numa-bind-cpus 30-33", "names CPU 32, and this process can use only 0-31"),
        ("-tp 2 --numa-bind-cpus 0-7", "places 1 of this machine's 2 ranks"),
    ],
)
def test_lists_that_do_not_fit_are_refused(place, line, said):
    with pytest.raises(StartupError, match=said):
        place(TWO_SOCKETS, line)


def test_linux_takes_the_memory_policy():
    """A thread has its own, so that of the tests is left as it is."""

    def policy_after(nodes):
        return binding._interleave(nodes), Path("/proc/thread-self/numa_maps").read_text().split()[1]

    node = min(numa.read().memory_nodes)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(policy_after, [1000]).result() == ("Invalid argument", "default")
        assert thread.submit(policy_after, [node]).result() == (None, f"interleave:{node}")
