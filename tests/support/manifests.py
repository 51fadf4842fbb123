"""What the services and a cluster's network would make of the rendered chart."""

import os
from unittest import mock

from tercet.cli import main
from tests.support.chart import selects
from tests.support.pods import expand

UNDECLARED_PORT = 41234


def settings(container):
    """What the command line makes of a container's arguments and variables."""
    variables = {one["name"]: expand(one["value"], {}) if "value" in one else "1" for one in container["env"]}
    with mock.patch.dict(os.environ, variables, clear=True):
        parsed = main.parse(container["args"])[1]
    known = {f"TERCET_{name.upper()}" for name in type(parsed).model_fields}
    assert {name for name in variables if name.startswith("TERCET_")} <= known
    return parsed


def open_paths(made):
    """Every (from, to, port) that the NetworkPolicies allow, among the release's Pods and a stranger beside them."""
    pods = {name.removeprefix("llm-tercet-").removeprefix("default-"): pod for name, pod in made.templates().items()}
    pods["stranger"] = {"metadata": {"labels": {}}, "spec": {"containers": [{}]}}

    def matches(peer, pod):
        return (
            selects(peer["podSelector"]["matchLabels"], pod) if "podSelector" in peer else not peer["namespaceSelector"]
        )

    def allows(pod, direction, side, other, port):
        policies = [policy["spec"] for policy in made.of("NetworkPolicy")]
        policies = [spec for spec in policies if direction in spec["policyTypes"] and matches(spec, pod)]
        return not policies or any(
            ("ports" not in rule or port in [one["port"] for one in rule["ports"]])
            and (side not in rule or any(matches(peer, other) for peer in rule[side]))
            for spec in policies
            for rule in spec.get(direction.lower(), ())
        )

    def ports(pod):
        declared = [one["containerPort"] for one in pod["spec"]["containers"][0].get("ports", ())]
        return declared and [*declared, UNDECLARED_PORT]

    return {
        (source, target, port)
        for source in pods
        for target in pods
        for port in ports(pods[target])
        if allows(pods[source], "Egress", "to", pods[target], port)
        and allows(pods[target], "Ingress", "from", pods[source], port)
    }
