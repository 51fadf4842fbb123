"""The NUMA nodes that this process may use, and how to divide their cores among ranks."""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

_SYSTEM, _PROCESS = Path("/sys/devices/system"), Path("/proc/self")
_LEAST_BALANCE = 0.75
"""Ranks go at the pace of the slowest. Whole nodes are given out if the smallest share is this much of an even one."""


class Core(NamedTuple):
    """A physical one. Cores sort so that those of one node, and the nodes of one socket, are neighbours."""

    socket: int
    node: int  # whose memory is nearest
    cpus: tuple[int, ...]  # its SMT siblings


class Topology(NamedTuple):
    """Within the process's affinity and cpuset. It is empty on any system but Linux."""

    cores: Sequence[Core] = ()
    memory_nodes: Collection[int] = ()  # some may have no cores, as with CXL or HBM
    has_memory_policy: bool = False  # over several nodes, as numactl gives a process

    @property
    def divisible(self) -> bool:
        """Whether there are several nodes, and nobody has yet said where the memory goes."""
        return len(nodes_of(self.cores)) > 1 and not self.has_memory_policy


def read() -> Topology:
    if not hasattr(os, "sched_getaffinity"):
        return Topology()
    allowed = os.sched_getaffinity(0)
    folders = {int(path.name.removeprefix("node")): path for path in (_SYSTEM / "node").glob("node[0-9]*")}
    with_memory = _read_list(_SYSTEM / "node/has_memory") or set(folders)
    if mems := re.search(r"^Mems_allowed_list:\s*(\S+)", _read(_PROCESS / "status"), re.MULTILINE):
        with_memory = (with_memory & parse_list(mems[1])) or with_memory
    homes: dict[int, int] = {}
    for node, folder in folders.items():
        distances = dict(zip(sorted(folders), map(int, _read(folder / "distance").split()), strict=False))
        nearest = min((other != node, distances.get(other, 0), other) for other in with_memory)[-1]
        homes |= dict.fromkeys(_read_list(folder / "cpulist"), nearest)
    siblings, sockets = defaultdict[tuple[int, int], list[int]](list), dict[int, int]()
    for cpu in sorted(allowed):
        folder, node = _SYSTEM / f"cpu/cpu{cpu}/topology", homes.get(cpu, min(with_memory, default=0))
        if node not in sockets:
            sockets[node] = int(_read(folder / "physical_package_id") or 0)
        siblings[node, min(_read_list(folder / "thread_siblings_list"), default=cpu)].append(cpu)
    cores = sorted(Core(sockets[node], node, tuple(cpus)) for (node, _), cpus in siblings.items())
    return Topology(cores, with_memory or {0}, len(sockets) > 1 and _has_memory_policy())


def _has_memory_policy() -> bool:
    """Each mapping shows it. The system call that tells is closed to most containers."""
    _, _, first_mapping = _read(_PROCESS / "numa_maps").partition(" ")
    return bool(first_mapping) and not first_mapping.startswith(("default", "local"))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _read_list(path: Path) -> set[int]:
    return parse_list(text) if (text := _read(path)) else set()


def nodes_of(cores: Iterable[Core]) -> list[int]:
    return sorted({core.node for core in cores})


def cpus_of(cores: Iterable[Core]) -> list[int]:
    return sorted(cpu for core in cores for cpu in core.cpus)


def by_node(cores: Sequence[Core]) -> list[list[Core]]:
    return [list(own) for _, own in groupby(cores, lambda core: core.node)]


def whole_nodes(cores: Sequence[Core], count: int) -> list[list[Core]] | None:
    """`count` shares, each of as many nodes as the others. None if there are no such shares of about one size."""
    nodes = by_node(cores)
    size, rest = divmod(len(nodes), count)
    if rest:
        return None
    shares = [[core for node in nodes[first : first + size] for core in node] for first in range(0, len(nodes), size)]
    return shares if min(map(len, shares)) * count >= _LEAST_BALANCE * len(cores) else None


def divide(cores: Sequence[Core], count: int) -> list[list[Core]]:
    """Every core goes to one of `count` shares, and each lies on as few nodes as it can. Empty with too few cores."""
    if count > len(cores):
        return []
    if shares := whole_nodes(cores, count):
        return shares
    nodes = by_node(cores)
    each, rest = divmod(count, len(nodes))
    if not rest and whole_nodes(cores, len(nodes)) and each <= min(map(len, nodes)):
        return [share for node in nodes for share in _cut(node, each)]
    return _cut(cores, count)


def _cut(cores: Sequence[Core], count: int) -> list[list[Core]]:
    return [list(cores[len(cores) * index // count : len(cores) * (index + 1) // count]) for index in range(count)]


def parse_list(text: str) -> set[int]:
    """Of CPUs or nodes, as Linux and numactl write them. A mistake is a ValueError."""
    numbers = set[int]()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError("a list of CPUs must look like 0-31 or 0,2,4-7")
        numbers.update(span)
    return numbers


def format_list(numbers: Iterable[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def cpu_lists(value: Any) -> Any:
    """A flag's value, with a list for each rank: as words, between bars as in vLLM's variable, or in JSON."""
    if not isinstance(value, str | list):
        return value
    return [format_list(parse_list(word)) for word in _words(value)]


def node_numbers(value: Any) -> Any:
    """The same, with a node for each rank. Commas may part them too."""
    if not isinstance(value, str | list):
        return value
    return [number for word in _words(value) for number in word.split(",") if number]


def _words(value: str | list[Any]) -> list[str]:
    return [word for text in ([value] if isinstance(value, str) else value) for word in _entries(str(text))]


def _entries(text: str) -> list[str]:
    if text.lstrip().startswith("["):
        try:
            return list(map(str, json.loads(text)))
        except (ValueError, RecursionError):
            raise ValueError("it starts as a JSON list, and is none") from None
    return re.split(r"\s*\|\s*|\s+", re.sub(r"\s*,\s*", ",", text.strip()))
