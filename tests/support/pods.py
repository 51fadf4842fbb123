"""Runs a release's Pods as local processes, from nothing but their manifests.

A Pod gets its declared command and environment, and no other variable but PATH. Only what a cluster would provide is
replaced: a container port by a free one on loopback, a Service's address by its Pod's, and a volume by a folder.
"""

import base64
import contextlib
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.chart import selects
from tests.support.processes import Process, eventually, free_port

# What Kubernetes and a LeaderWorkerSet's controller tell the Pods of a worker of two nodes.
_FIELDS = {"status.podIP": "127.0.0.1", "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']": "1"}


def expand(text, variables):
    """As a kubelet does."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


class Node(contextlib.ExitStack):
    def __init__(self, folder, manifests, secrets, claims):
        """`secrets` are the texts, by name and key, of those that the release does not make. `claims` are folders."""
        super().__init__()
        self.manifests, self._claims, self.secrets = manifests, claims, dict(secrets)
        self.master_port = free_port()
        for secret in manifests.of("Secret"):
            texts = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            self.secrets[secret["metadata"]["name"]] = texts
        self._pods = {name: Pod(self, folder / name, template) for name, template in manifests.templates().items()}
        for pod in self._pods.values():
            pod.mount_volumes()

    def pod(self, ending):
        (pod,) = [pod for name, pod in self._pods.items() if name.endswith(ending)]
        return pod

    def deployed(self):
        return [self._pods[one["metadata"]["name"]] for one in self.manifests.of("Deployment")]

    def resolve(self, text):
        for service in self.manifests.of("Service"):
            name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
            for found in list(re.finditer(rf"(?<![\w.-]){name}(?:\.{namespace}\.svc)?(?::(\d+))?(?![\w.-])", text)):
                (pod,) = [pod for pod in self._pods.values() if selects(service["spec"]["selector"], pod.template)]
                port = int(found[1] or (443 if text.startswith("https:") else 80))
                if service["spec"].get("clusterIP") != "None":  # nothing translates the ports of a headless one
                    (port,) = [one["targetPort"] for one in service["spec"]["ports"] if one["port"] == port]
                text = text.replace(found[0], f"127.0.0.1:{pod.ports[port]}")
        return text

    def fill(self, folder, volume):
        folder.parent.mkdir(parents=True, exist_ok=True)
        if (claim := volume.get("persistentVolumeClaim")) and not claim["claimName"].endswith("-redis"):  # starts empty
            folder.symlink_to(self._claims[claim["claimName"]])
            return
        folder.mkdir()
        if config := volume.get("configMap"):
            for name, text in self.manifests.one("ConfigMap", config["name"])["data"].items():
                (folder / name).write_text(self.resolve(text))
        if secret := volume.get("secret"):
            texts = self.secrets[secret["secretName"]]
            for item in secret.get("items") or [{"key": key, "path": key} for key in texts]:
                (folder / item["path"]).write_text(texts[item["key"]])


class Pod:
    def __init__(self, node, folder, template):
        self._node, self.folder, self.template = node, folder, template
        (self.container,) = template["spec"]["containers"]
        self.ports = {}  # by name, and by the declared number
        for port in self.container.get("ports", ()):
            self.ports[port["name"]] = self.ports[port["containerPort"]] = free_port()
        self._mounts = [mount["mountPath"] for mount in self.container.get("volumeMounts", ())]

    def mount_volumes(self):
        self.folder.mkdir()
        volumes = {volume["name"]: volume for volume in self.template["spec"].get("volumes", ())}
        for mount in self.container.get("volumeMounts", ()):
            assert "subPath" not in mount
            self._node.fill(self.path(mount["mountPath"]), volumes[mount["name"]])

    def path(self, inside):
        return self.folder / inside.lstrip("/")

    def environment(self):
        declared = {}
        if "tercet/node" in self.template["metadata"]["labels"]:
            declared = {"LWS_LEADER_ADDRESS": "127.0.0.1", "TERCET_MASTER_PORT": str(self._node.master_port)}
        for variable in self.container["env"]:
            if "value" in variable:
                value = self._localize(expand(variable["value"], declared))
            elif secret := variable["valueFrom"].get("secretKeyRef"):
                value = self._node.secrets[secret["name"]][secret["key"]]
            elif field := variable["valueFrom"].get("fieldRef"):
                value = _FIELDS[field["fieldPath"]]
            else:
                kind, resource = variable["valueFrom"]["resourceFieldRef"]["resource"].split(".")
                amount = str(self.container["resources"][kind][resource])
                value = str(math.ceil(float(amount.replace("m", "e-3"))))
            declared[variable["name"]] = value
        return declared | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def command(self, words=None):
        """Through `env -i`, which leaves out the variables of the tests themselves."""
        environment = self.environment()
        words = words or [*self.container["command"], *self.container.get("args", ())]
        words = [self._localize(expand(word, environment)) for word in words]
        loopback = ["--bind", "127.0.0.1"] if words[0] == "redis-server" else []
        return ["env", "-i", *(f"{name}={value}" for name, value in environment.items()), *words, *loopback]

    def start(self):
        self.process = self._node.enter_context(Process(self.command(), self.folder, 0))

    def run(self, words=None):
        return subprocess.run(self.command(words), capture_output=True, text=True, timeout=120)

    def passes(self, kind):
        assert self.process.popen.poll() is None, self.process.log
        probe = self.container[kind]
        if "exec" in probe:
            return self.run(probe["exec"]["command"]).returncode == 0
        with contextlib.suppress(OSError, httpx.TransportError):
            if "tcpSocket" in probe:
                socket.create_connection(("127.0.0.1", self.ports[probe["tcpSocket"]["port"]])).close()
                return True
            get = probe["httpGet"]
            url = f"{get['scheme'].lower()}://127.0.0.1:{self.ports[get['port']]}{get['path']}"
            return httpx.get(url, verify=False, trust_env=False, timeout=30).is_success  # a kubelet trusts any
        return False

    def wait(self, kind):
        eventually(lambda: self.passes(kind), 240)

    def _localize(self, text):
        if text == "0.0.0.0":
            return "127.0.0.1"
        if text.isdigit():
            return str(self.ports.get(int(text), text))
        if any(text == mount or text.startswith(f"{mount}/") for mount in self._mounts):
            return str(self.path(text))
        return self._node.resolve(text)
