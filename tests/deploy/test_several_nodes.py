"""A worker of several nodes, as a LeaderWorkerSet."""

import signal

import pytest

from tests.support.chart import CHART, LEADER_WORKER_SETS, OFFLINE, helm, render, selects
from tests.support.models import save_tiny_llama
from tests.support.pods import Node
from tests.support.tokenizers import save_sentencepiece_style

TWO_NODES = {"nnodes": 2, "pipeline-parallel-size": 2}
LEADER, FOLLOWER = "llm-tercet-chat-nodes-leader", "llm-tercet-chat-nodes-follower"


@pytest.fixture(scope="module")
def made():
    """The example, beside a model on one node."""
    other = {"model": "a/b", "worker": {"profile": "gpu", "flags": {"pipeline-parallel-size": 2}}}
    values = {
        "models": {"chat": {"worker": {"autoscaling": {"enabled": True}}}, "other": other},
        "monitoring": {"prometheusUrl": "http://prometheus:9090"},
        "networkPolicy": {"restrictEgress": True},
    }
    return render(values, "--values", CHART / "examples" / "several-nodes.yaml")


def selected(made, labels):
    return [name for name, pod in made.templates().items() if selects(labels, pod)]


def test_each_pod_asks_for_the_gpus_of_its_own_ranks(made):
    pods = [made.templates()[name] for name in (LEADER, FOLLOWER, "llm-tercet-other-worker")]
    assert [pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] for pod in pods] == [4, 4, 2]


def test_a_group_restarts_scales_and_drains_as_one(made):
    group = made.one("LeaderWorkerSet")
    template = group["spec"]["leaderWorkerTemplate"]
    assert (template["size"], template["restartPolicy"]) == (2, "RecreateGroupOnPodRestart")
    assert group["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"] == {"maxSurge": 0, "maxUnavailable": 1}
    target = {"apiVersion": group["apiVersion"], "kind": "LeaderWorkerSet", "name": group["metadata"]["name"]}
    assert made.one("ScaledObject")["spec"]["scaleTargetRef"] == target
    assert "replicas" not in group["spec"]
    budget = made.one("PodDisruptionBudget", "chat-worker")["spec"]
    assert selected(made, budget["selector"]["matchLabels"]) == [LEADER, FOLLOWER]


def test_gateways_find_the_leader_alone(made):
    assert selected(made, made.one("Service", "chat-worker")["spec"]["selector"]) == [LEADER]
    taken = [service["metadata"]["name"] for service in made.of("Service")]
    assert made.one("LeaderWorkerSet")["metadata"]["name"] not in taken  # its controller makes one of that name


def test_only_a_models_own_nodes_reach_each_other_on_any_port(made):
    specs = [policy["spec"] for policy in made.of("NetworkPolicy")]
    for direction, side in (("ingress", "from"), ("egress", "to")):
        [(spec, rule)] = [(spec, rule) for spec in specs for rule in spec.get(direction, ()) if "ports" not in rule]
        assert direction.title() in spec["policyTypes"]
        for peer in (spec, *rule[side]):
            assert selected(made, peer["podSelector"]["matchLabels"]) == [LEADER, FOLLOWER]


@pytest.mark.parametrize(
    ("worker", "arguments", "complaint"),
    [
        ({}, (), "the cluster has no LeaderWorkerSet"),
        ({"flags": {"nnodes": 2}}, LEADER_WORKER_SETS, "set the flag pipeline-parallel-size"),
        ({"flags": {"node-rank": 1}}, LEADER_WORKER_SETS, "node-rank"),
        ({"disruptionBudget": {"maxUnavailable": "25%"}}, LEADER_WORKER_SETS, "would count Pods"),
        ({"strategy": {"type": "Recreate"}}, LEADER_WORKER_SETS, "only RollingUpdate"),
        ({"cache": {"persistent": True, "accessMode": "ReadWriteOnce"}}, LEADER_WORKER_SETS, "nodes cannot share"),
        ({}, (*LEADER_WORKER_SETS, "--set", f"fullnameOverride={'x' * 26},models.{'y' * 20}.model=a/b"), "over 48"),
    ],
)
def test_a_mistake_is_refused_by_name(worker, arguments, complaint):
    done = helm("template", CHART, *OFFLINE, *arguments, values={"worker": {"flags": TWO_NODES} | worker})
    assert done.returncode == 1
    assert complaint in done.stderr


def test_the_pods_commands_join_and_evicting_the_follower_drains_both(tmp_path):
    save_tiny_llama(folder := tmp_path / "model", vocab_size=len(save_sentencepiece_style(tmp_path / "model")))
    model = {
        "model": "/models",
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "worker": {"flags": TWO_NODES | {"kernels": "reference", "num-gpu-blocks-override": 16}},
    }
    manifests = render({"models": {"chat": model}, "redis": {"bundled": False}})
    with Node(tmp_path, manifests, {}, {"models": folder}) as node:
        leader, follower = pods = [node.pod(name) for name in (LEADER, FOLLOWER)]
        for pod in pods:
            pod.start()
        for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
            leader.wait(kind)
            assert kind not in follower.container
        follower.process.wait_for("Node 1 of 2 is ready").popen.send_signal(signal.SIGTERM)
        assert [pod.process.popen.wait(60) for pod in pods] == [0, 0]
        assert not any('"error"' in pod.process.log for pod in pods)
