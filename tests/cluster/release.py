"""The chart's release on the node, seen as its operator and its clients see it."""

import base64
import contextlib
import json
from types import SimpleNamespace

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.kubernetes import is_ready, wait_until
from tests.support.chart import CHART
from tests.support.clients import openai_client

_KILLED = 137


def name_of(one):
    return one["metadata"]["name"]


class Release:
    def __init__(self, node, cluster, namespace):
        self.node, self.namespace, self._http = node, namespace, cluster.http

    def apply(self, *layers):
        """Installs or upgrades. Each layer is like a values file, and later ones win."""
        files = [self.node.config / f"values-{index}.json" for index in range(len(layers))]
        for file, values in zip(files, layers, strict=True):
            file.write_text(json.dumps(values))
        self.namespace.helm("upgrade", "--install", "llm", CHART, *(f"--values={file}" for file in files))
        self.settle()

    def settle(self):
        """Waits until every Deployment has all its Pods, and the old ones have gone."""

        def complete(deployment):
            wanted, status = deployment["spec"]["replicas"], deployment["status"]
            counts = [status.get(name, 0) for name in ("replicas", "updatedReplicas", "availableReplicas")]
            return status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == [wanted] * 3

        def settled():
            assert self.namespace.refusals() == []
            pods = self.pods()
            exits = self.exits(pods)
            assert set(exits.values()) <= {_KILLED}, f"Pods failed: {exits}. See {self.node.folder / 'logs'}."
            staying = all(is_ready(pod) and "deletionTimestamp" not in pod["metadata"] for pod in pods)
            return staying and all(map(complete, self.namespace.list("deployments")))

        self.wait_until(settled, "the Pods", 1200)

    def wait_until(self, *arguments):
        return wait_until(self.node, *arguments)

    def pods(self, component=None):
        return self.namespace.list("pods", "app.kubernetes.io/component" + (f"={component}" if component else "!=test"))

    @staticmethod
    def exits(pods):
        """By Pod, the last exit status of each container that has ended before."""
        return {
            name_of(pod): status["lastState"]["terminated"]["exitCode"]
            for pod in pods
            for status in pod["status"].get("containerStatuses", [])
            if "terminated" in status["lastState"]
        }

    def delete(self, pod):
        self._http.delete(self.namespace.path(f"pods/{name_of(pod)}")).raise_for_status()

    def kill(self, pod):
        """With no warning, as when memory runs out. The kubelet starts the container again."""
        container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        self.node.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", container)

    @property
    def key(self):
        return base64.b64decode(self.namespace.get("secrets/llm-tercet")["data"]["api-key"]).decode()

    @property
    def url(self):
        """Of the gateways' Service, so through kube-proxy."""
        return f"http://{self.namespace.get('services/llm-tercet-gateway')['spec']['clusterIP']}"

    def client(self):
        return openai_client(self, self.key).with_options(timeout=200)

    @contextlib.contextmanager
    def front(self):
        """Each request has a connection of its own, and so may reach either gateway."""
        headers = {"Authorization": f"Bearer {self.key}", "Connection": "close"}
        with httpx.Client(base_url=self.url, headers=headers, timeout=200, trust_env=False) as http:
            yield SimpleNamespace(http=http)

    def get(self, pod, path):
        options = {"headers": {"Authorization": f"Bearer {self.key}"}, "timeout": 60, "trust_env": False}
        return httpx.get(f"http://{pod['status']['podIP']}:8000{path}", **options).raise_for_status()

    def metric(self, pods, name, **labels):
        """The sum of its samples in these Pods that have these labels."""
        families = [one for pod in pods for one in text_string_to_metric_families(self.get(pod, "/metrics").text)]
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
