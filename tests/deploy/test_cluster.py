"""The real helm against a real API server and its controllers, in namespaces that enforce Pod Security `restricted`."""

import base64
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet_gateway.fleet import spec
from tests.support.chart import CHART, EXAMPLES, render
from tests.support.cluster import control_plane
from tests.support.processes import eventually

WORKERS = "app.kubernetes.io/component=worker"
PODS = {
    "canary": {"gateway": 2, "render": 2, "worker": 3, "redis": 1},
    "chat-and-embedder": {"gateway": 2, "render": 2, "worker": 3, "redis": 1},
    "cpu": {"gateway": 2, "render": 1, "worker": 2, "redis": 1},
    "one-gpu": {"gateway": 2, "render": 1, "worker": 1, "redis": 1},
    "prefill-and-decode": {"gateway": 2, "render": 1, "worker": 1, "prefill": 1, "redis": 1},
    "production": {"gateway": 1, "render": 1, "worker": 1},  # the rest is for the autoscalers
    "several-nodes": {"gateway": 2, "render": 1, "redis": 1},  # the rest is for the LeaderWorkerSet's controller
    "small": {"gateway": 1, "render": 1, "worker": 1},
    "tensor-parallel": {"gateway": 2, "render": 1, "worker": 2, "redis": 1},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.declare("keda.sh", "v1alpha1", "ScaledObject")
        cluster.declare("monitoring.coreos.com", "v1", "ServiceMonitor")
        cluster.declare("monitoring.coreos.com", "v1", "PrometheusRule")
        cluster.declare("gateway.networking.k8s.io", "v1", "HTTPRoute")
        cluster.declare("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet")
        yield cluster


def census(namespace):
    return Counter(pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in namespace.list("pods"))


def names(objects):
    return {one["metadata"]["name"] for one in objects}


def tags(pods):
    return sorted(pod["spec"]["containers"][0]["image"].rpartition(":")[2] for pod in pods)


def test_install_scale_upgrade_rollback_and_uninstall(cluster):
    namespace = cluster.restricted_namespace("life")
    values = {"image": {"tag": "one"}, "worker": {"profile": "gpu", "cache": {"persistent": True}}}
    notes = namespace.helm("install", "llm", CHART, values=values)
    namespace.roll_out()
    assert census(namespace) == {"gateway": 2, "render": 1, "worker": 1, "redis": 1}
    assert "http://llm-tercet-gateway.life.svc/v1" in notes
    assert "curl http://127.0.0.1:8000/v1/chat/completions" in notes
    name, key = re.search(r'get secret (\S+) .*index .data "(.*?)"', notes).groups()
    secrets = namespace.get(f"secrets/{name}")["data"]
    assert len({base64.b64decode(secret) for secret in secrets.values()}) == 3
    assert len(base64.b64decode(secrets[key])) == 40
    assert base64.b64decode(secrets[key]).decode() not in notes

    # Scaling restarts nothing.
    first = names(namespace.list("pods"))
    values["worker"]["replicas"], values["render"] = 3, {"replicas": 2}
    namespace.helm("upgrade", "llm", CHART, values=values)
    namespace.roll_out()
    assert census(namespace) == {"gateway": 2, "render": 2, "worker": 3, "redis": 1}
    assert first < names(namespace.list("pods"))

    # A node's drain may take one worker, and must wait for its replacement.
    budget = "poddisruptionbudgets/llm-tercet-default-worker"
    eventually(lambda: namespace.get(budget)["status"].get("currentHealthy") == 3)
    one, another, _ = namespace.list("pods", WORKERS)
    assert (namespace.evict(one), namespace.evict(another)) == (201, 429)
    eventually(lambda: len(namespace.list("pods", WORKERS)) == 3)
    namespace.roll_out()

    # While no new Pod is ready, one worker has given up its GPU, and no gateway has stopped.
    values["image"]["tag"] = "two"
    namespace.helm("upgrade", "llm", CHART, values=values)
    eventually(lambda: tags(namespace.list("pods", WORKERS)) == ["one", "one", "two"])
    eventually(lambda: tags(namespace.list("pods", "app.kubernetes.io/component=gateway")) == ["one", "one", "two"])
    namespace.roll_out()
    assert tags(namespace.list("pods", "app.kubernetes.io/component!=redis")) == ["two"] * 7
    assert namespace.get(f"secrets/{name}")["data"] == secrets

    namespace.helm("rollback", "llm")
    namespace.roll_out()
    assert tags(namespace.list("pods", "app.kubernetes.io/component!=redis")) == ["one"] * 7
    assert namespace.get(f"secrets/{name}")["data"] == secrets

    namespace.helm("uninstall", "llm")
    for resource in ("pods", "deployments", "services", "secrets", "persistentvolumeclaims", "poddisruptionbudgets"):
        eventually(lambda resource=resource: namespace.list(resource) == [], 90)


def test_prefill_workers_are_added_and_removed_in_place(cluster):
    def roles():
        pods = namespace.list("pods", "app.kubernetes.io/component in (worker, prefill)")
        variables = [{one["name"]: one.get("value") for one in pod["spec"]["containers"][0]["env"]} for pod in pods]
        return Counter(own.get("TERCET_ROLE") for own in variables)

    def upgrade(**prefill):
        notes = namespace.helm("upgrade", "--install", "llm", CHART, values={"worker": worker, "prefill": prefill})
        namespace.roll_out()
        return notes

    namespace = cluster.restricted_namespace("roles")
    worker = {"kvCacheDir": {"persistent": True, "size": "1Gi", "fillPercent": 85}}
    lasting = "deployments/llm-tercet-default-worker", "persistentvolumeclaims/llm-tercet-default-kv-cache"
    assert "fillPercent" not in upgrade()
    uids = [namespace.get(resource)["metadata"]["uid"] for resource in lasting]
    assert "lower worker.kvCacheDir.fillPercent to 84" in upgrade(enabled=True, replicas=2)
    assert roles() == {"decode": 1, "prefill": 2}
    upgrade(enabled=False)
    eventually(lambda: roles() == {None: 1}, 90)
    assert [namespace.get(resource)["metadata"]["uid"] for resource in lasting] == uids


def test_a_canary_goes_forward_and_back_and_restarts_nothing_else(cluster):
    def apply(command="upgrade", **weights):
        served = {"old": ["chat", "alias"], "new": ["chat@v2", "alias"]}
        models = {
            key: {"model": key, "weight": own, "flags": {"served-model-name": served[key]}}
            for key, own in weights.items()
        }
        if command == "upgrade":
            namespace.helm("upgrade", "--install", "llm", CHART, values={"models": models})
        else:
            namespace.helm("rollback", "llm")
        namespace.roll_out()
        return spec.parse(namespace.get("configmaps/llm-tercet-fleet")["data"]["fleet.yaml"].encode())

    namespace = cluster.restricted_namespace("versions")
    assert apply(old=None).weights == {}
    first = names(namespace.list("pods"))
    told = apply(old="99.5", new=0.5)
    assert told.weights == {name: {"chat": 99.5, "chat@v2": 0.5} for name in ("chat", "alias")}
    assert told.workers == ["llm-tercet-new-worker:9000", "llm-tercet-old-worker:9000"]
    both = names(namespace.list("pods"))
    assert (first < both, len(both - first)) == (True, 2)
    assert apply(old=0, new=100).weights["chat"] == {"chat": 0, "chat@v2": 100}
    assert apply("rollback") == told
    assert names(namespace.list("pods")) == both
    assert apply(new=100).render == ["llm-tercet-new-render:9000"]
    eventually(lambda: census(namespace) == {"gateway": 2, "render": 1, "worker": 1, "redis": 1}, 90)
    assert both - first < names(namespace.list("pods"))


def test_an_upgrade_leaves_the_count_to_the_autoscaler(cluster):
    namespace = cluster.restricted_namespace("scaled")
    values = {"worker": {"autoscaling": {"enabled": True}}, "monitoring": {"prometheusUrl": "http://prometheus:9090"}}
    namespace.helm("install", "llm", CHART, values=values)
    namespace.patch("deployments/llm-tercet-default-worker/scale", {"spec": {"replicas": 4}}).raise_for_status()
    namespace.helm("upgrade", "llm", CHART, values=values | {"image": {"tag": "two"}})
    assert namespace.get("deployments/llm-tercet-default-worker")["spec"]["replicas"] == 4


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_accepted_and_gets_every_pod(cluster, example):
    namespace = cluster.restricted_namespace(example.stem)
    namespace.helm("install", "llm", CHART, "--values", example)
    eventually(lambda: namespace.refusals() or census(namespace) == PODS[example.stem], 90)
    assert namespace.refusals() == []


def test_the_pods_of_a_leader_worker_set_are_valid_and_restricted(cluster):
    namespace = cluster.restricted_namespace("nodes")
    values = {"worker": {"profile": "gpu", "flags": {"nnodes": 2, "pipeline-parallel-size": 2}}}
    namespace.helm("install", "llm", CHART, values=values)
    made = render(values).one("LeaderWorkerSet")["spec"]["leaderWorkerTemplate"]
    for field in ("leaderTemplate", "workerTemplate"):
        made[field]["metadata"]["name"] = field.lower()
        cluster.create(f"{namespace.path('pods')}?fieldValidation=Strict", made[field])
    assert len(namespace.list("pods", WORKERS)) == 2


def test_the_longest_names_are_accepted_and_so_is_the_pod_of_helm_test(cluster):
    namespace, release = cluster.restricted_namespace("names"), "7." + "x" * 51
    model = {"model": "a/b", "prefill": {"enabled": True}}
    namespace.helm("install", release, CHART, values={"models": {"1" * 20: model}})
    eventually(lambda: namespace.refusals() or census(namespace).total() == 6, 90)
    assert namespace.refusals() == []
    named_by_keda = names(namespace.list("deployments", "app.kubernetes.io/component!=prefill"))
    assert max(len(f"keda-hpa-{name}") for name in named_by_keda) == 63

    with ThreadPoolExecutor() as pool:
        test = pool.submit(namespace.try_helm, "test", release, "--timeout", "90s")
        eventually(lambda: test.done() or census(namespace)["test"], 90)
        for name in names(namespace.list("pods", "app.kubernetes.io/component=test")):
            namespace.patch(f"pods/{name}/status", {"status": {"phase": "Succeeded"}})
        assert re.search(r"Phase:\s+Succeeded", test.result().stdout), test.result().stderr


def test_the_namespace_would_refuse_a_pod_that_is_not_restricted(cluster):
    namespace = cluster.restricted_namespace("control")
    namespace.try_helm("install", "llm", CHART, values={"securityContext": {"allowPrivilegeEscalation": True}})
    assert 'violates PodSecurity "restricted' in eventually(namespace.refusals, 90)[0]
    assert namespace.list("pods") == []
