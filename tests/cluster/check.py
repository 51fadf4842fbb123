"""`make cluster-check`: the chart and the real images on a real node. Each test goes on from the last."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.cluster.kubernetes import add_local_volume, start_kubernetes
from tests.cluster.node import open_node
from tests.cluster.release import Release, name_of
from tests.cluster.traffic import CLIENTS, Traffic, undisturbed_texts
from tests.support.conversations import Chat, assert_none_moved, steady_chats
from tests.support.models import save_quick_chat_model

pytestmark = pytest.mark.timeout(0)  # every wait has a limit of its own

_SMALL = {"requests": {"cpu": "50m", "memory": "128Mi"}}
_MODEL = {
    "model": "/models/quick",
    "flags": {"served-model-name": "quick"},
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
}
# Probes, drains, strategies and security contexts are the chart's own.
INSTALLED = {
    "image": {"tag": "check", "pullPolicy": "Never"},
    "models": {"chat": _MODEL},
    "gateway": {"resources": _SMALL},
    "render": {"resources": _SMALL},
    "worker": {"resources": _SMALL, "flags": {"kv-cache-memory-bytes": "64M"}, "cache": {"persistent": True}},
    "redis": {"image": "localhost/redis:check"},
}
SCALED = {"worker": {"replicas": 2}}
UPGRADED = {"env": {"ROLLOUT": "2"}}
WITH_ROLES = {
    "worker": {"kvCacheDir": {"persistent": True, "size": "4Gi"}},
    "prefill": {"enabled": True, "replicas": 1, "cache": {"claimName": "llm-tercet-chat-worker"}},
}


def canary(weight):
    new = _MODEL | {"model": "/models/new", "flags": {"served-model-name": "quick@v2"}, "weight": weight}
    worker = {"worker": {"replicas": 1, "cache": {"claimName": "llm-tercet-chat-worker"}}}
    return {"models": {"chat": {"weight": 100 - weight}, "chat-v2": new | worker}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = Path(os.environ["CLUSTER_DIR"]).resolve()
    # Made while there is still a way to the hub.
    models = {"quick": save_quick_chat_model(tmp_path_factory.mktemp("quick"))}
    models["new"] = save_quick_chat_model(tmp_path_factory.mktemp("new"), seed=1)
    with pytest.MonkeyPatch.context() as patch, open_node(folder) as node:
        patch.setenv("PATH", str(folder / "tools/conda/bin"), prepend=os.pathsep)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        cluster = start_kubernetes(node)
        namespace = cluster.restricted_namespace("llm")

        node.run("mkdir", "/var/volumes/blocks", "/var/volumes/redis", "/var/volumes/models")
        for name, model in models.items():
            for file in shutil.move(model, node.volumes / "models" / name).iterdir():
                file.chmod(0o644)
            (node.volumes / "models" / name).chmod(0o755)
        add_local_volume(cluster, "models", "llm", "models", "ReadOnlyMany")
        add_local_volume(cluster, "cache", "llm", "llm-tercet-chat-worker", "ReadWriteMany")
        add_local_volume(cluster, "redis", "llm", "llm-tercet-redis", "ReadWriteOnce")
        add_local_volume(cluster, "blocks", "llm", "llm-tercet-chat-kv-cache", "ReadWriteMany")
        claim = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
        cluster.create(namespace.path("persistentvolumeclaims"), {"metadata": {"name": "models"}, "spec": claim})

        release = Release(node, cluster, namespace)
        try:
            release.apply(INSTALLED)
            yield release
        finally:
            node.keep_pod_logs()
            with contextlib.suppress(Exception), (folder / "logs/events.log").open("w") as log:
                for event in namespace.list("events"):
                    print(event["lastTimestamp"], event["involvedObject"]["name"], event["message"], file=log)


@pytest.fixture(scope="module")
def expected(release):
    """One at a time, from the first worker."""
    with release.client() as client:
        texts = undisturbed_texts(client)
    assert len(set(texts)) == len(texts)
    return texts


@pytest.fixture
def traffic(release, expected):
    @contextlib.contextmanager
    def flowing():
        with release.client() as client, Traffic(client, expected) as traffic:

            def flow():
                enough = len(traffic.seconds) + 2 * CLIENTS
                release.wait_until(lambda: len(traffic.seconds) >= enough, "streams")

            flow()
            yield
            flow()

    return flowing()


def busy(release, component="worker"):
    """A Pod that is generating now."""

    def find():
        pods = release.pods(component)
        return next((pod for pod in pods if release.metric([pod], "tercet:worker_running_sequences")), None)

    return release.wait_until(find, f"a busy {component}")


def serve_all(release, pods):
    def served():
        return all(release.metric([pod], "tercet:worker_prompt_tokens_total") for pod in pods)

    release.wait_until(served, "every worker to get requests", 120)


def loaded_blocks(release, source):
    pods = release.pods("worker") + release.pods("prefill")
    return release.metric(pods, "tercet:worker_loaded_blocks_total", source=source)


def test_install_and_helm_test(release):
    assert "quick: The sky is" in release.namespace.helm("test", "llm", "--logs")
    assert release.exits(release.pods()) == {}


def test_a_second_worker_joins_and_compiles_nothing(release, traffic):
    def kernels():
        return {path: path.stat().st_mtime_ns for path in release.node.folder.glob("kernels/numba/**/*.*")}

    with traffic:
        compiled, before = kernels(), set(map(name_of, release.pods()))
        release.apply(INSTALLED, SCALED)
        serve_all(release, release.pods("worker"))
    assert before < set(map(name_of, release.pods()))
    assert compiled
    assert kernels() == compiled


def test_a_deleted_worker_loses_nothing(release, traffic):
    with traffic:
        release.delete(pod := busy(release))
        release.settle()
    assert len(set(map(name_of, release.pods("worker"))) - {name_of(pod)}) == 2


def test_streams_of_a_killed_worker_go_on_at_the_other(release, traffic):
    def resumed():
        return release.metric(release.pods("gateway"), "tercet:resumed_sequences_total")

    with traffic:
        before = resumed()
        for _ in range(3):  # its streams may end just before the signal comes
            release.kill(pod := busy(release))
            killed = pod["status"]["containerStatuses"][0]["containerID"]

            def restarted(pod=pod, killed=killed):
                (status,) = release.namespace.get(f"pods/{name_of(pod)}")["status"]["containerStatuses"]
                return status["containerID"] != killed

            release.wait_until(restarted, "the restart")
            release.settle()
            if resumed() > before:
                break
    assert resumed() > before


def test_a_canary_goes_forward_and_back_and_is_removed_with_no_request_lost(release):
    def is_open(gateway):
        return "quick@v2" in release.get(gateway, "/v1/fleet").json()["open_versions"]["quick"]

    def weigh(weight):
        def shares():
            return [release.metric([pod], "tercet:version_weight", model_name="quick@v2") for pod in gateways]

        began = time.monotonic()
        release.apply(INSTALLED, SCALED, canary(weight))
        release.wait_until(lambda: shares() == [weight / 100] * 2, "the weights")
        release.wait_until(lambda: not weight or all(map(is_open, gateways)), "the canary")
        print(f"A weight of {weight} was in force after {time.monotonic() - began:.0f} s")

    gateways, before, held = release.pods("gateway"), set(map(name_of, release.pods())), []
    with release.front() as front:
        with steady_chats([front]) as chats:
            for weight, least, most in (10, 3, 20), (100, 100, 100), (0, 0, 0), (100, 100, 100):
                weigh(weight)
                begun = [Chat([front], f"Question {weight} {number}") for number in range(100)]
                assert least <= [chat.turn() for chat in begun].count("quick@v2") <= most
                held += begun[:20]
                for chat in held:
                    chat.turn()
        assert_none_moved(held + chats)
        with steady_chats([front]) as last:  # all at once, as in an emergency
            release.apply(INSTALLED, SCALED)
        assert {chat.turn() for chat in held} == {"quick"}
    print(f"{sum(len(chat.versions) for chat in held + chats + last)} turns of conversations, none lost")
    assert set(map(name_of, release.pods())) == before


def test_a_rolling_upgrade_loses_nothing(release, traffic):
    before = set(map(name_of, release.pods()))
    with traffic:
        release.apply(INSTALLED, SCALED, UPGRADED)
    assert before & set(map(name_of, release.pods())) == set(map(name_of, release.pods("redis")))
    assert release.exits(release.pods()) == {}
    assert "quick: The sky is" in release.namespace.helm("test", "llm", "--logs")


def test_an_upgrade_to_prefill_workers_and_a_folder_of_blocks_loses_nothing(release, traffic):
    with traffic:
        release.apply(INSTALLED, SCALED, UPGRADED, WITH_ROLES)
        release.wait_until(lambda: loaded_blocks(release, "prefill"), "blocks from the prefill worker", 120)
    assert release.exits(release.pods()) == {}
    assert release.metric(release.pods("worker") + release.pods("prefill"), "tercet:worker_block_errors_total") == 0


def test_a_deleted_prefill_worker_loses_nothing(release, traffic):
    with traffic:
        release.delete(pod := busy(release, "prefill"))
        release.settle()
        serve_all(release, successors := release.pods("prefill"))
    assert len(set(map(name_of, successors)) - {name_of(pod)}) == 1


def test_blocks_outlive_all_the_workers(release, expected):
    for pod in release.pods("worker") + release.pods("prefill"):
        release.delete(pod)
    release.settle()
    with release.client() as client:
        assert undisturbed_texts(client) == expected
    assert loaded_blocks(release, "folder")


def test_uninstall_ends_every_pod(release):
    release.namespace.helm("uninstall", "llm")
    release.wait_until(lambda: not release.pods(), "the Pods to end")
