"""Folders like /sys/devices/system and /proc/self, in the shapes of real machines."""

from pathlib import Path


def machine(folder, nodes, *, siblings=0, sockets=None, memory=None, mems=None, distances=None, policy="default"):
    """`nodes` gives each node's range of cores. A core's second CPU, if any, is `siblings` above its first."""

    def write(path, text):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{text}\n")

    cpus = set()
    for node, cores in nodes.items():
        own = [(core, core + siblings) if siblings else (core,) for core in cores]
        write(f"system/node/node{node}/cpulist", ",".join(str(cpu) for core in own for cpu in core))
        usual = [10 if other == node else 21 for other in nodes]
        write(f"system/node/node{node}/distance", " ".join(map(str, (distances or {}).get(node, usual))))
        for core in own:
            for cpu in core:
                write(f"system/cpu/cpu{cpu}/topology/thread_siblings_list", ",".join(map(str, core)))
                write(f"system/cpu/cpu{cpu}/topology/physical_package_id", (sockets or {}).get(node, node))
            cpus.update(core)
    memory = memory or ",".join(map(str, nodes))
    write("system/node/has_memory", memory)
    write("self/status", f"Name:\tpython\nMems_allowed:\t00000003\nMems_allowed_list:\t{mems or memory}\nSeccomp:\t0")
    write("self/numa_maps", f"55c8a2826000 {policy} file=/usr/bin/python mapped=2 N0=2")
    return cpus


def pretend(monkeypatch, folder: Path, nodes, *, affinity=None, quota=None, **shape):
    """That this process runs on such a machine, with no GPU."""
    cpus = machine(folder, nodes, **shape)
    allowed = set(affinity or cpus)
    cores = min(sum(map(len, nodes.values())), len(allowed), quota or len(allowed))
    monkeypatch.setattr("tercet.runtime.numa._SYSTEM", folder / "system")
    monkeypatch.setattr("tercet.runtime.numa._PROCESS", folder / "self")
    monkeypatch.setattr("tercet.runtime.resources.cores", lambda: cores)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: allowed)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TERCET_NUM_THREADS", raising=False)


TWO_SOCKETS = {"nodes": {0: range(8), 1: range(8, 16)}, "siblings": 16}
# Sub-NUMA clusters, on a board that numbers its CPUs and its nodes across the sockets.
FOUR_CLUSTERS = {"nodes": {node: range(node, 16, 4) for node in range(4)}, "sockets": {0: 0, 1: 1, 2: 0, 3: 1}}
