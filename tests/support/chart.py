"""The Helm chart, rendered by the real helm."""

import json
import os
import subprocess
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "tercet"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
OFFLINE = "--set", "generateSecretsOffline=true"
LEADER_WORKER_SETS = "--api-versions", "leaderworkerset.x-k8s.io/v1"


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """It sees no cluster but the one that `kubeconfig` names."""
    environment = {"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", "/"), "KUBECONFIG": str(kubeconfig)}
    command = ["helm", *map(str, arguments), *(["--values", "-"] if values is not None else [])]
    return subprocess.run(command, input=json.dumps(values), env=environment, capture_output=True, text=True)


def render(values=None, *arguments, release="llm"):
    arguments = "--namespace", "serving", *OFFLINE, *LEADER_WORKER_SETS, *arguments
    done = helm("template", release, CHART, *arguments, values=values)
    assert done.returncode == 0, done.stderr
    return Manifests(filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader)))


class Manifests(list):
    def of(self, kind):
        return [one for one in self if one["kind"] == kind]

    def one(self, kind, ending=""):
        (found,) = [one for one in self.of(kind) if one["metadata"]["name"].endswith(ending)]
        return found

    def templates(self):
        """By name, every Pod that the release would run."""
        deployments = {one["metadata"]["name"]: one["spec"]["template"] for one in self.of("Deployment")}
        nodes = {
            f"{one['metadata']['name']}-{role}": one["spec"]["leaderWorkerTemplate"][field]
            for one in self.of("LeaderWorkerSet")
            for role, field in (("leader", "leaderTemplate"), ("follower", "workerTemplate"))
        }
        return deployments | nodes | {pod["metadata"]["name"]: pod for pod in self.of("Pod")}

    def pod(self, ending):
        return self.one("Deployment", ending)["spec"]["template"]["spec"]

    def container(self, ending):
        (container,) = self.pod(ending)["containers"]
        return container

    def env(self, ending):
        return {one["name"]: one.get("value", one.get("valueFrom")) for one in self.container(ending)["env"]}


def selects(labels, template):
    return labels.items() <= template["metadata"]["labels"].items()
