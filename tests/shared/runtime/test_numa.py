import os

import psutil
import pytest

from tercet.cli import main
from tercet.cli.flags import to_environment
from tercet.cli.serve import machine
from tercet.runtime import numa
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import WorkerSettings
from tests.support.numa import FOUR_CLUSTERS, TWO_SOCKETS, pretend

MACHINES = {
    "two sockets with SMT": (TWO_SOCKETS, {0: (8, "0-7,16-23"), 1: (8, "8-15,24-31")}),
    "a cpuset on one socket": (TWO_SOCKETS | {"affinity": [9, 10, 25]}, {1: (2, "9-10,25")}),
    "a cpuset with one node's memory": (TWO_SOCKETS | {"mems": "1"}, {1: (16, "0-31")}),
    "HBM in nodes of its own": ({"nodes": {0: range(4), 1: range(4, 8), 2: [], 3: []}}, {0: (4, "0-3"), 1: (4, "4-7")}),
    "POWER's sparse numbers": ({"nodes": {0: range(2), 8: range(2, 4), 252: []}}, {0: (2, "0-1"), 8: (2, "2-3")}),
    "dies with no memory": (
        {
            "nodes": {node: range(2 * node, 2 * node + 2) for node in range(4)},
            "memory": "0,2",
            "distances": {1: [16, 10, 22, 22], 3: [22, 22, 16, 10]},
        },
        {0: (4, "0-3"), 2: (4, "4-7")},
    ),
}


@pytest.mark.parametrize(("shape", "expected"), MACHINES.values(), ids=MACHINES)
def test_cores_belong_to_the_nearest_memory_that_may_be_used(tmp_path, monkeypatch, shape, expected):
    pretend(monkeypatch, tmp_path, **shape)
    topology = numa.read()
    found = {own[0].node: (len(own), numa.format_list(numa.cpus_of(own))) for own in numa.by_node(topology.cores)}
    assert (found, topology.divisible) == (expected, len(expected) > 1)


def test_this_machine_is_read_as_others_read_it():
    cores = numa.read().cores
    assert numa.cpus_of(cores) == sorted(os.sched_getaffinity(0))
    assert len(cores) <= psutil.cpu_count(logical=False)


def test_no_sysfs_is_one_node_and_another_system_none(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "_SYSTEM", tmp_path)
    assert numa.nodes_of(numa.read().cores) == [0]
    monkeypatch.delattr(os, "sched_getaffinity")
    assert not numa.read().cores


@pytest.mark.parametrize(
    ("shape", "count", "expected"),
    [
        (TWO_SOCKETS, 1, ["0-31"]),
        (TWO_SOCKETS, 3, ["0-4,16-20", "5-9,21-25", "10-15,26-31"]),
        (TWO_SOCKETS, 4, ["0-3,16-19", "4-7,20-23", "8-11,24-27", "12-15,28-31"]),
        (TWO_SOCKETS, 17, []),
        (TWO_SOCKETS | {"affinity": range(2, 16)}, 2, ["2-7", "8-15"]),
        (TWO_SOCKETS | {"affinity": range(10)}, 2, ["0-4", "5-9"]),
        (FOUR_CLUSTERS, 2, ["0,2,4,6,8,10,12,14", "1,3,5,7,9,11,13,15"]),
    ],
)
def test_shares_leave_no_core_idle(tmp_path, monkeypatch, shape, count, expected):
    pretend(monkeypatch, tmp_path, **shape)
    assert [numa.format_list(numa.cpus_of(share)) for share in numa.divide(numa.read().cores, count)] == expected


def parse(line):
    return main.parse(["serve", "org/model", *line.split()])[1]


@pytest.mark.parametrize(
    ("line", "variable", "expected"),
    [
        ("", "auto", (True, [], [])),
        ("", "nobind", (False, [], [])),
        ("", "0-3, 8|4-7", (True, [], ["0-3,8", "4-7"])),
        ("--no-numa-bind", "0-3", (False, [], [])),
        ("--numa-bind --numa-bind-nodes 0 0 1", "nobind", (True, [0, 0, 1], [])),
        ("--numa-bind-nodes [0,1] --numa-bind-cpus 0,2,3 7", "", (True, [0, 1], ["0,2-3", "7"])),
    ],
)
def test_vllms_flags_and_variable_reach_a_worker(monkeypatch, line, variable, expected):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", variable)
    for name, value in to_environment(
        parse(line).model_dump(mode="json", include={*WorkerSettings.model_fields})
    ).items():
        monkeypatch.setenv(name, value)
    worker = main.parse(["worker"])[1]
    assert (worker.numa_bind, worker.numa_bind_nodes, worker.numa_bind_cpus) == expected
    assert worker.tensor_parallel_size is None


@pytest.mark.parametrize(
    ("line", "variable", "said"),
    [
        ("", "0-3|", "^VLLM_CPU_OMP_THREADS_BIND is refused: it must be auto, nobind"),
        ("--numa-bind-cpus 7-3", "", "^--numa-bind-cpus is refused: a list of CPUs must look like"),
        ("--numa-bind-cpus 0-99999999999", "", "^--numa-bind-cpus is refused"),
        ("--numa-bind-cpus [0", "", "JSON list"),
        ("--numa-bind-nodes -1", "", "^--numa-bind-nodes is refused"),
        ("--no-numa-bind --numa-bind-nodes 0", "", "cannot go with --no-numa-bind"),
        ("--num-workers 2 --numa-bind-nodes 0", "", "an entry for each rank of each worker"),
    ],
)
def test_mistakes_stop_start_up(monkeypatch, line, variable, said):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", variable)
    with pytest.raises(StartupError, match=said):
        machine.divide_machine([parse(line)], [1])


SOCKET_0, SOCKET_1 = "0-7,16-23", "8-15,24-31"


@pytest.mark.parametrize(
    ("line", "quota", "expected"),
    [
        ("", None, [(None, None)]),
        ("--num-workers 2", None, [(8, [SOCKET_0]), (8, [SOCKET_1])]),
        ("--num-prefill-workers 1 -pp 2", None, [(8, [SOCKET_0] * 2), (8, [SOCKET_1] * 2)]),
        ("--num-workers 2 -tp 2", 12, [(6, ["0-3,16-19", "4-7,20-23"]), (6, ["8-11,24-27", "12-15,28-31"])]),
        ("--num-workers 2", 4, [(2, None)] * 2),
        ("--num-workers 2 --num-threads 32", None, [(32, None)] * 2),
        ("--num-workers 2 --no-numa-bind", None, [(8, None)] * 2),
        ("--num-workers 2 --numa-bind-cpus 1 2-3", None, [(None, ["1"]), (None, ["2-3"])]),
    ],
)
def test_serve_gives_a_models_workers_nodes_of_their_own(tmp_path, monkeypatch, line, quota, expected):
    pretend(monkeypatch, tmp_path, **TWO_SOCKETS, quota=quota)
    found = [flags for flags, _ in machine.divide_machine([parse(line)], [1])]
    assert [(flags.get("num_threads"), flags.get("numa_bind_cpus")) for flags in found] == expected
