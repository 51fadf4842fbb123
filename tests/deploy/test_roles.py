"""Prefill workers, the volume for blocks, and the paths by which workers fetch blocks from each other."""

import itertools

import pytest

from tests.support.chart import CHART, LEADER_WORKER_SETS, OFFLINE, helm, render, selects
from tests.support.manifests import UNDECLARED_PORT, open_paths, settings

ROLES = "prefill.enabled=true"
FOLDER = "worker.kvCacheDir.persistent=true,worker.kvCacheDir.size=1Gi"
NODES = "worker.flags.nnodes=2,worker.flags.pipeline-parallel-size=2"


@pytest.fixture(scope="module")
def made():
    """The example, beside a model with no roles and a claim of its own."""
    other = {"model": "a/b", "worker": {"kvCacheDir": {"claimName": "mine", "size": "1.5G", "fillPercent": 80}}}
    other["worker"]["kvCacheDir"]["accessMode"] = "ReadWriteOnce"
    values = {"models": {"other": other}, "networkPolicy": {"restrictEgress": True}}
    return render(values, "--values", CHART / "examples" / "prefill-and-decode.yaml")


def between_workers(made):
    return {path for path in open_paths(made) if all(end.endswith(("worker", "prefill")) for end in path[:2])}


def test_prefill_workers_differ_from_the_others_only_as_they_are_told(made):
    decode, prefill, other = (made.container(name) for name in ("chat-worker", "chat-prefill", "other-worker"))
    ours, theirs = settings(decode).model_dump(), settings(prefill).model_dump()
    differences = {name: (ours[name], theirs[name]) for name in ours if ours[name] != theirs[name]}
    assert differences == {"role": ("decode", "prefill"), "tensor_parallel_size": (2, 1)}
    assert (settings(other).role, prefill["image"]) == ("both", decode["image"])
    assert prefill["resources"] == {"requests": {"cpu": 4, "memory": "96Gi"}, "limits": {"nvidia.com/gpu": 1}}
    assert settings(made.container("gateway")).workers == [
        f"llm-tercet-{name}:9000" for name in ("chat-worker", "chat-prefill", "other-worker")
    ]


def test_the_section_for_all_prefill_workers_lies_between_a_models_two():
    models = {
        "a": {"model": "x/a", "worker": {"replicas": 5, "flags": {"max-num-seqs": 5, "enforce-eager": True}}},
        "b": {"model": "x/b", "prefill": {"replicas": 3, "flags": {"max-num-seqs": None}}},
        "c": {"model": "x/c", "prefill": {"enabled": False}},
    }
    made = render({"models": models, "prefill": {"enabled": True, "replicas": 2, "flags": {"max-num-seqs": 2}}})
    a, b = (settings(made.container(f"{key}-prefill")) for key in "ab")
    assert (a.max_num_seqs, a.enforce_eager, b.max_num_seqs, b.enforce_eager) == (2, True, 256, False)
    assert [made.one("Deployment", f"{key}-prefill")["spec"]["replicas"] for key in "ab"] == [2, 3]
    assert "llm-tercet-c-prefill" not in made.templates()
    assert settings(made.container("c-worker")).role == "both"


def test_no_selector_picks_both_roles_and_every_service_is_scraped(made):
    for kind in ("Service", "Deployment", "PodDisruptionBudget"):
        for name in ("llm-tercet-chat-worker", "llm-tercet-chat-prefill"):
            selector = made.one(kind, name)["spec"]["selector"]
            labels = selector.get("matchLabels", selector)
            assert [name for name, pod in made.templates().items() if selects(labels, pod)] == [name]
    monitors = [monitor["spec"]["selector"]["matchLabels"] for monitor in made.of("ServiceMonitor")]
    assert sum(selects(labels, made.one("Service", "prefill")) for labels in monitors) == 1


def test_each_role_has_its_own_autoscaler(made):
    scalers = {one["spec"]["scaleTargetRef"]["name"]: one["spec"] for one in made.of("ScaledObject")}
    assert {
        name: (
            spec["minReplicaCount"],
            spec["maxReplicaCount"],
            {trigger["name"]: trigger["metadata"]["threshold"] for trigger in spec["triggers"]},
        )
        for name, spec in scalers.items()
    } == {
        "llm-tercet-chat-worker": (2, 4, {"queued": "4", "running": "32"}),
        "llm-tercet-chat-prefill": (1, 4, {"tokens": "32768"}),
    }
    assert not any("replicas" in made.one("Deployment", name)["spec"] for name in scalers)
    config = scalers["llm-tercet-chat-prefill"]["advanced"]["horizontalPodAutoscalerConfig"]
    assert config["name"] == "llm-tercet-chat-prefill"
    assert config["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 600


def test_both_roles_keep_blocks_on_one_claim_with_room_for_each_to_overshoot(made):
    def folder(name):
        given = settings(container := made.container(name))
        (mount,) = [one for one in container["volumeMounts"] if one["mountPath"] == str(given.kv_cache_dir)]
        (volume,) = [one for one in made.pod(name)["volumes"] if one["name"] == mount["name"]]
        return volume["persistentVolumeClaim"]["claimName"], given.kv_cache_dir_size

    claim, limit = folder("chat-worker")
    assert folder("chat-prefill") == (claim, limit)
    assert made.one("PersistentVolumeClaim", claim)["spec"] == {
        "accessModes": ["ReadWriteMany"],
        "storageClassName": "shared-files",
        "resources": {"requests": {"storage": "1Ti"}},
    }
    workers = sum(one["spec"]["maxReplicaCount"] for one in made.of("ScaledObject"))
    assert 0.9 * 2**40 < limit * (1 + workers / 16) < 2**40
    assert folder("other-worker") == ("mine", 1_200_000_000)
    assert made.one("Deployment", "other-worker")["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert sorted(one["metadata"]["name"] for one in made.of("PersistentVolumeClaim")) == [
        f"llm-tercet-{name}" for name in ("chat-kv-cache", "chat-prefill", "chat-worker", "redis")
    ]


def test_scaling_a_role_changes_no_pod():
    few, many = (render(None, "--set", f"{ROLES},{FOLDER},prefill.replicas={count}") for count in (1, 20))
    assert few.templates() == many.templates()
    assert [many.one("Deployment", name)["spec"]["replicas"] for name in ("worker", "prefill")] == [1, 20]


def test_a_folder_on_a_volume_of_ones_own_takes_the_flags():
    given = settings(
        render({"worker": {"flags": {"kv-cache-dir": "/tmp/kv", "kv-cache-dir-size": "2G"}}}).container("worker")
    )
    assert (str(given.kv_cache_dir), given.kv_cache_dir_size) == ("/tmp/kv", 2**31)


def test_workers_reach_those_of_their_own_model_alone(made):
    roles = "chat-worker", "chat-prefill"
    any_port = set(itertools.product(roles, roles, (8000, 9000, UNDECLARED_PORT)))
    assert between_workers(made) == any_port | {("other-worker", "other-worker", 9000)}
    assert {path for path in open_paths(made) if "chat-prefill" in path} - any_port == {
        ("gateway", "chat-prefill", 9000),
        ("chat-prefill", "redis", 6379),
        ("stranger", "chat-prefill", 8000),
        ("test", "chat-prefill", 8000),
    }


def test_the_way_that_blocks_pass_decides_the_ports():
    def model(name, transfer, roles=False):
        return {"model": name, "worker": {"flags": {"kv-transfer": transfer}}, "prefill": {"enabled": roles}}

    models = {"grpc": model("a", "grpc", True), "nixl": model("b", "nixl"), "off": model("c", "off")}
    models |= {"one": model("d", "auto"), "twin": model("d", "auto")}
    roles, twins = ("grpc-worker", "grpc-prefill"), ("one-worker", "twin-worker")
    assert between_workers(render({"models": models, "networkPolicy": {"restrictEgress": True}})) == {
        *itertools.product(roles, roles, [9000]),
        *itertools.product(twins, twins, [9000]),
        *(("nixl-worker", "nixl-worker", port) for port in (8000, 9000, UNDECLARED_PORT)),
    }


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("worker.flags.role=decode", "set models.default.prefill.enabled to true"),
        ("models.a.model=x,models.a.prefill.replicas=2", "models.a.prefill needs enabled: true"),
        (f"{ROLES},{NODES}", "nnodes above 1 cannot go with prefill workers"),
        (f"{FOLDER},{NODES}", "nnodes above 1 cannot go with kvCacheDir"),
        (f"worker.flags.kv-offloading-size=1,{NODES}", "nnodes above 1 cannot go with the flag kv-offloading-size"),
        (f"{ROLES},prefill.flags.enable-prefix-caching=false", "default.prefill: enable-prefix-caching: false cannot"),
        (f"{ROLES},worker.flags.kv-transfer=off", "kv-transfer: off cannot go with prefill workers"),
        (f"{ROLES},worker.flags.grpc-certfile=/tls/crt", "set the flag grpc-ca-file too"),
        (f"{ROLES},prefill.flags.block-size=32", "block-size is unset for worker and 32 for prefill"),
        (f"{ROLES},worker.flags.revision=a,prefill.flags.revision=b", 'revision is "a" for worker and "b" for prefill'),
        (f"{ROLES},prefill.profile=gpu", "format is float16 for worker and auto for prefill"),
        (f"{ROLES},worker.profile=gpu,prefill.flags.dtype=float16", "format is auto for worker and float16"),
        (f"{ROLES},worker.cache.claimName=a,worker.cache.accessMode=ReadWriteOnce", "name another claim"),
        (f"{ROLES},worker.autoscaling.enabled=true,prefill.replicas=2", "inherits the workers' autoscaling"),
        (f"{ROLES},prefill.autoscaling.enabled=true", "default.prefill.autoscaling needs monitoring.prometheusUrl"),
        (f"{ROLES},{FOLDER},worker.kvCacheDir.accessMode=ReadWriteOnce", "2 workers cannot share a ReadWriteOnce"),
        (f"{FOLDER},worker.flags.kv-cache-dir-size=1G", "sets the flag kv-cache-dir-size"),
        (f"{FOLDER},worker.kvCacheDir.claimName=a,models.a.model=x,models.b.model=y", "both keep blocks on the claim"),
        ("worker.kvCacheDir.claimName=a", "kvCacheDir needs size"),
        ("worker.flags.kv-offloading-size=6", "takes 6 GiB of the Pod's memory, and resources.requests.memory is 6Gi"),
    ],
)
def test_a_mistake_is_refused_by_name(setting, complaint):
    done = helm("template", CHART, *OFFLINE, *LEADER_WORKER_SETS, "--set", setting)
    assert done.returncode == 1
    assert complaint in done.stderr


def test_roles_on_unlike_hardware_are_taken_once_their_caches_are_alike():
    made = render(None, "--set", f"{ROLES},prefill.profile=gpu,prefill.flags.dtype=float16")
    assert [settings(made.container(name)).kernels for name in ("worker", "prefill")] == ["auto", "triton"]
