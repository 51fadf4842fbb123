import os
from pathlib import Path

import httpx
import pytest

from tests.support.chart import render
from tests.support.models import save_quick_chat_model
from tests.support.pods import Node

TENANTS = """
tenants:
  team: {keys: [team-key]}
  trial: {keys: [trial-key], requests_per_minute: 1}
"""
VALUES = {
    "secrets": {"tenants": {"name": "tenants"}},
    "models": {
        "chat": {
            "model": "/models",
            "flags": {"served-model-name": ["quick", "alias"], "max-model-len": "1K"},
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
            "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
            "render": {"flags": {"chat-template": "$(HOME) costs $$5. {{ messages[0].content }}"}},
            "worker": {
                "flags": {"kv-cache-memory-bytes": 16_000_000},
                "resources": {"requests": {"cpu": "500m"}},
                "autoscaling": {"enabled": True},
            },
        }
    },
    "ingress": {"enabled": True},
    "allowPlainHttp": True,
    "monitoring": {
        "prometheusUrl": "http://prometheus:9090",
        **{name: {"enabled": True} for name in ("serviceMonitors", "alerts", "dashboard")},
    },
}


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """A release whose Pods run as processes, and have passed their probes. Leave them alive."""
    claims = {
        "models": save_quick_chat_model(tmp_path_factory.mktemp("quick")),
    }
    secrets = {"tenants": {"tenants.yaml": TENANTS}}
    with Node(tmp_path_factory.mktemp("pods"), render(VALUES), secrets, claims) as node:
        # The kernels that this machine has compiled, as a persistent cache would have them.
        kernels = os.environ.get("NUMBA_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tercet")
        (kernels := Path(kernels).expanduser()).mkdir(parents=True, exist_ok=True)
        node.pod("worker").path("/cache/numba").symlink_to(kernels)
        for pod in node.deployed():
            pod.start()
        for kind in ("startupProbe", "readinessProbe"):
            for pod in node.deployed():
                if kind in pod.container:
                    pod.wait(kind)
        yield node


@pytest.fixture(scope="session")
def api(node):
    """The gateway's Service, with the key that the chart made."""
    headers = {"Authorization": f"Bearer {node.secrets['llm-tercet']['api-key']}"}
    url = node.resolve("http://llm-tercet-gateway.serving.svc")
    with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
        yield client
