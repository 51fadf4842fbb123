"""Limits on cgroups, in a folder laid out as the kernel would."""

import pytest

from tercet.runtime import resources

V1 = "5:memory:{0}\n3:cpu,cpuacct:{0}\n1:name=systemd:/other\n0::/\n"
V1_LIMITS = {"memory/{}/memory.limit_in_bytes": "5000000", "cpu/{}/cpu.cfs_quota_us": "150000"}
V1_LIMITS["cpu/{}/cpu.cfs_period_us"] = "100000"
V1_OPEN = V1_LIMITS | {"memory/{}/memory.limit_in_bytes": "9223372036854771712", "cpu/{}/cpu.cfs_quota_us": "-1"}
V2_LIMITS = {"{}/memory.max": "5000000", "{}/cpu.max": "150000 100000"}
V2_OPEN = {"{}/memory.max": "max", "{}/memory.high": "max", "{}/cpu.max": "max 100000"}
VERSIONS = {"v1": (V1, V1_LIMITS, V1_OPEN), "v2": ("0::{0}\n", V2_LIMITS, V2_OPEN)}


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)


def seen(root, membership, groups):
    for group, files in groups.items():
        for name, text in files.items():
            (path := root / name.format(group)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
    (root / "membership").write_text(membership)
    return resources.cores(root, root / "membership"), resources.memory_bytes(root, root / "membership")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "limited", [".", "slurm", "slurm/job:7", "slurm/job:7/step", "other", "slurm/job:7/step/child"]
)
@pytest.mark.parametrize("host_prefix", ["", "/docker/f00d"])
def test_a_limit_binds_its_cgroup_and_those_below(tmp_path, version, limited, host_prefix):
    membership, limits, no_limits = VERSIONS[version]
    groups = dict.fromkeys([".", "slurm", "slurm/job:7", "slurm/job:7/step"], no_limits) | {limited: limits}
    cores, memory = seen(tmp_path, membership.format(f"{host_prefix}/slurm/job:7/step"), groups)
    if limited in ("other", "slurm/job:7/step/child"):
        assert (cores, memory > 10**8) == (8, True)
    else:
        assert (cores, memory) == (1, 5000000)


def test_the_tightest_limit_wins(tmp_path):
    groups = {"a": {"{}/memory.high": "3000000", "{}/cpu.max": "400000 100000"}}
    groups["a/b"] = {"{}/memory.max": "5000000", "{}/cpu.max": "300000 100000"}
    assert seen(tmp_path, "0::/a/b\n", groups) == (3, 3000000)
