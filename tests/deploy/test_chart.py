"""What the chart renders, and what it refuses."""

import json
import re
import runpy

import pytest
import yaml

from tercet import __version__
from tests.support.chart import CHART, EXAMPLES, OFFLINE, helm, render, selects
from tests.support.manifests import open_paths, settings

PRODUCTION = CHART / "examples" / "production.yaml"
CANARY = "models.a.model=m,models.b.model=n,models.b.flags.served-model-name=m@v2"
SERVICES = "gateway", "render", "worker"


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(scope="module")
def examples():
    return {path.stem: render(None, "--values", path) for path in EXAMPLES}


def test_a_version_serves_on_until_the_gateways_have_heard_of_its_removal(examples):
    pods = [examples["canary"].pod(name) for name in ("chat-worker", "v2-worker", "v2-render")]
    assert [pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"] for pod in pods] == [5, 120, 125]
    assert [pod["terminationGracePeriodSeconds"] for pod in pods] == [140, 255, 170]


def test_the_schema_is_in_step_with_the_settings():
    written = runpy.run_path(str(CHART.parent / "schema.py"))["build"]()
    assert json.loads((CHART / "values.schema.json").read_text()) == written, "Run: python deploy/helm/schema.py"


def test_lint_finds_nothing():
    done = helm("lint", "--strict", CHART, "--values", PRODUCTION)
    assert done.returncode == 0, done.stdout


def test_the_defaults_serve_a_small_model_from_the_images_of_this_version(default):
    assert settings(default.container("worker")).model == "HuggingFaceTB/SmolLM2-360M-Instruct"
    assert [default.container(name)["image"] for name in SERVICES] == [
        f"localhost/tercet-{name}:{__version__}" for name in ("gateway", "render", "worker-cpu")
    ]


def test_naming_the_images_and_a_model_is_enough():
    made = render(None, "--set", "image.registry=example.com:5000/ml/,image.tag=v1,models.chat.model=a/b")
    assert sorted(made.templates()) == [
        f"llm-tercet-{name}" for name in ("chat-render", "chat-worker", "gateway", "redis", "test")
    ]
    assert made.container("render")["image"] == "example.com:5000/ml/tercet-render:v1"


def test_every_example_gives_settings_that_the_services_take(default, examples):
    for made in (default, *examples.values()):
        for template in made.templates().values():
            (container,) = template["spec"]["containers"]
            assert template["metadata"]["labels"]["app.kubernetes.io/component"] == container["name"]
            assert template["spec"]["enableServiceLinks"] is False
            assert template["spec"]["automountServiceAccountToken"] is False
            assert container["securityContext"]["readOnlyRootFilesystem"] is True
            if container["name"] in (*SERVICES, "prefill"):
                for variable in container["env"]:
                    if variable["name"] == "TERCET_REDIS_URL":
                        assert variable["value"].startswith("redis://")
                drain = settings(container).shutdown_timeout + container["lifecycle"]["preStop"]["sleep"]["seconds"]
                assert template["spec"]["terminationGracePeriodSeconds"] == drain + 15


def test_each_selector_picks_its_own_pods_alone(examples):
    made = examples["chat-and-embedder"]
    for one in (*made.of("Service"), *made.of("Deployment"), *made.of("PodDisruptionBudget")):
        labels = one["spec"]["selector"].get("matchLabels", one["spec"]["selector"])
        assert [name for name, pod in made.templates().items() if selects(labels, pod)] == [one["metadata"]["name"]]
    gateway = settings(made.container("gateway"))
    assert gateway.workers == ["llm-tercet-chat-worker:9000", "llm-tercet-embed-worker:9000"]
    assert gateway.expected_models == ["chat", "embed"]
    for address in (*gateway.render, *gateway.workers):
        service = made.one("Service", address.partition(":")[0])["spec"]
        assert service["clusterIP"] == "None"
        assert {port["appProtocol"] for port in service["ports"]} == {"tcp"}  # or a mesh refuses a Pod's address


def test_a_gpu_worker_has_a_gpu_for_each_rank_and_rolls_without_a_spare(examples):
    made = examples["tensor-parallel"]
    container, pod = made.container("worker"), made.pod("worker")
    assert container["image"].startswith("localhost/tercet-worker-cuda:")
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert (settings(container).tensor_parallel_size, settings(container).kernels) == (4, "triton")
    assert pod["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
    volumes = {volume.pop("name"): volume for volume in map(dict, pod["volumes"])}
    assert {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]} == {
        "/cache": {"persistentVolumeClaim": {"claimName": made.of("PersistentVolumeClaim")[0]["metadata"]["name"]}},
        "/tmp": {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}},
    }
    assert made.one("Deployment", "worker")["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    token = {"secretKeyRef": {"name": "huggingface", "key": "token"}}
    assert [made.env(name).get("HF_TOKEN") for name in SERVICES] == [None, token, token]
    probe = container["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 3600
    assert all(made.one("Deployment", name)["spec"]["progressDeadlineSeconds"] > 3600 for name in ("gateway", "worker"))


def test_cpu_workers_have_the_same_ranks_on_any_host(default):
    assert settings(default.container("worker")).tensor_parallel_size == 1
    flags = {"tensor-parallel-size": 2, "numa-bind-cpus": ["0-3,8", "4-7"], "numa-bind-nodes": [0, 1]}
    given = settings(render({"worker": {"flags": flags}}).container("worker"))
    assert [getattr(given, name.replace("-", "_")) for name in flags] == list(flags.values())


def test_a_cpu_worker_needs_no_gpu_and_surges_unless_its_cache_is_exclusive(default):
    assert default.container("worker")["resources"] == {"requests": {"cpu": 2, "memory": "6Gi"}}
    assert default.env("worker")["TERCET_NUM_THREADS"]["resourceFieldRef"]["resource"] == "requests.cpu"
    assert default.one("Deployment", "worker")["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    made = render({"worker": {"cache": {"claimName": "mine", "accessMode": "ReadWriteOnce"}}})
    assert made.one("Deployment", "worker")["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert made.pod("worker")["volumes"][0]["persistentVolumeClaim"] == {"claimName": "mine"}
    assert [claim["metadata"]["name"][-6:] for claim in made.of("PersistentVolumeClaim")] == ["-redis"]


@pytest.mark.parametrize(
    ("volume", "source", "claims"),
    [
        ({}, {"persistentVolumeClaim": {"claimName": "llm-tercet-redis"}}, ["llm-tercet-redis"]),
        ({"claimName": "mine"}, {"persistentVolumeClaim": {"claimName": "mine"}}, []),
        ({"persistent": False}, {"emptyDir": {}}, []),
    ],
)
def test_redis_keeps_what_is_stored_on_a_volume(volume, source, claims):
    made = render({"redis": {"volume": volume}})
    assert made.pod("redis")["volumes"] == [{"name": "data", **source}]
    assert [claim["metadata"]["name"] for claim in made.of("PersistentVolumeClaim")] == claims


def test_a_model_overrides_the_defaults_even_with_false_zero_and_nothing():
    worker = {
        "flags": {"enforce-eager": True, "max-num-seqs": 8, "trust-remote-code": True, "num-threads": 3},
        "tolerations": [{"operator": "Exists"}],
        "nodeSelector": {"pool": "a"},
    }
    own = {
        "flags": {"enforce-eager": False, "shutdown-timeout": 0, "max-num-seqs": None},
        "replicas": 0,
        "tolerations": [],
        "nodeSelector": {"zone": "b"},
        "disruptionBudget": {"enabled": False},
        "env": {"HF_HOME": "/cache/mine", "HF_HUB_OFFLINE": 1},
    }
    flags = {"trust-remote-code": False, "hf-overrides": {"rope_scaling": None, "max_position_embeddings": 10**7}}
    models = {"a": {"model": "x/a", "flags": flags, "worker": own}, "b": {"model": "x/b"}, "gone": None}
    made = render(
        {"flags": {"log-level": "debug"}, "env": {"HF_HOME": "/cache/all"}, "worker": worker, "models": models}
    )
    a, b = (settings(made.container(f"{key}-worker")) for key in "ab")
    assert (a.enforce_eager, a.trust_remote_code, a.shutdown_timeout, a.max_num_seqs) == (False, False, 0, 256)
    assert (b.enforce_eager, b.trust_remote_code, b.shutdown_timeout, b.max_num_seqs) == (True, True, 120, 8)
    assert a.hf_overrides == settings(made.container("a-render")).hf_overrides == flags["hf-overrides"]
    assert (a.num_threads, a.log_level, settings(made.container("gateway")).log_level) == (3, "debug", "debug")
    assert [made.env(f"{key}-worker")["HF_HOME"] for key in "ab"] == ["/cache/mine", "/cache/all"]
    assert made.env("a-worker")["HF_HUB_OFFLINE"] == "1"
    assert [made.one("Deployment", f"{key}-worker")["spec"]["replicas"] for key in "ab"] == [0, 1]
    assert [made.pod(f"{key}-worker").get("tolerations") for key in "ab"] == [None, worker["tolerations"]]
    assert made.pod("a-worker")["nodeSelector"] == {"pool": "a", "zone": "b"}
    assert (len(made.of("Deployment")), len(made.of("PodDisruptionBudget"))) == (6, 4)


def test_the_grace_period_follows_the_drain_however_it_is_set():
    flags = "gateway.flags.shutdown-timeout=600.5,gateway.flags.shutdown-delay=7,worker.flags.shutdown-timeout=null"
    made = render(None, "--set", flags)
    assert made.pod("gateway")["terminationGracePeriodSeconds"] == 10 + 608 + 15
    assert made.pod("worker")["terminationGracePeriodSeconds"] == 5 + 30 + 15
    assert settings(made.container("gateway")).shutdown_timeout == 600.5


def test_secrets_are_in_secrets_alone(default, examples):
    secret = default.one("Secret")
    assert sorted(secret["data"]) == ["api-key", "grpc-token", "redis-password"]
    assert render().one("Secret")["data"]["api-key"] != secret["data"]["api-key"]
    held = {name: sorted(v for v, source in default.env(name).items() if "secretKeyRef" in source) for name in SERVICES}
    assert held == {
        "gateway": ["TERCET_API_KEY", "TERCET_GRPC_TOKEN", "TERCET_REDIS_PASSWORD"],
        "render": ["TERCET_GRPC_TOKEN"],
        "worker": ["TERCET_GRPC_TOKEN", "TERCET_REDIS_PASSWORD"],
    }
    assert examples["production"].of("Secret") == []
    assert examples["production"] == render(None, "--values", PRODUCTION, "--set", "generateSecretsOffline=false")


def test_only_a_gateway_without_auth_is_told_that_open_is_meant(default):
    opened = render({"gateway": {"auth": False}})
    assert [settings(opened.container(name)).allow_unauthenticated for name in SERVICES] == [True, False, False]
    assert not any(settings(default.container(name)).allow_unauthenticated for name in SERVICES)


def test_the_manual_states_what_a_release_requests(default, examples):
    def number(amount):
        found = re.fullmatch(r"(\d+)(m|Mi|Gi)?", str(amount))
        return int(found[1]) / {"m": 1000, "Mi": 1024}.get(found[2], 1)

    manual = (CHART.parents[2] / "docs/deploy.md").read_text()
    for made in (default, examples["small"]):
        pods = [
            one["spec"]["template"]["spec"] for one in made.of("Deployment") for _ in range(one["spec"]["replicas"])
        ]
        requests = [pod["containers"][0]["resources"]["requests"] for pod in pods]
        cores, memory = (sum(number(request[kind]) for request in requests) for kind in ("cpu", "memory"))
        assert f"{cores:g} cores and {memory:.1f} GiB" in manual


@pytest.mark.parametrize(
    ("values", "url"),
    [
        ({"redis": {"url": "rediss://user@cache:6380/1"}}, "rediss://user@cache:6380/1"),
        ({"secrets": {"redisUrl": {"name": "mine"}}}, {"secretKeyRef": {"name": "mine", "key": "redis-url"}}),
        ({"redis": {"bundled": False}}, None),
    ],
)
def test_redis_may_be_external_or_absent(values, url):
    made = render(values | {"gateway": {"auth": False}})
    assert [one for one in made if one["metadata"]["name"].endswith("redis")] == []
    assert list(made.one("Secret")["data"]) == ["grpc-token"]
    for name in ("gateway", "worker"):
        assert made.env(name).get("TERCET_REDIS_URL") == url
        assert not made.env(name).keys() & {"TERCET_REDIS_PASSWORD", "TERCET_API_KEY"}


def test_the_ingress_and_the_route_are_set_up_for_streams(default, examples):
    ingress = examples["chat-and-embedder"].one("Ingress")
    assert ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    assert ingress["spec"]["tls"] == [{"hosts": ["llm.example.com"], "secretName": "llm-tls"}]
    rules = examples["production"].one("HTTPRoute")["spec"]["rules"]
    for rule in rules:
        assert rule["timeouts"] == {"request": "0s"}
        assert rule["backendRefs"] == [{"name": "llm-tercet-gateway", "port": 80}]
    paths = [path["path"] for path in ingress["spec"]["rules"][0]["http"]["paths"]]
    assert [match["path"]["value"] for rule in rules for match in rule["matches"]] == paths
    releases = default, examples["chat-and-embedder"], examples["production"]
    assert [settings(made.container("gateway")).sse_keep_alive_interval for made in releases] == [0, 15, 15]


def test_the_playground_is_routed_and_its_root_is_no_prefix(examples):
    """As one, it would pass /metrics and /load."""
    paths = examples["chat-and-embedder"].one("Ingress")["spec"]["rules"][0]["http"]["paths"]
    types = {path["path"]: path["pathType"] for path in paths}
    assert (types["/"], types["/playground"]) == ("Exact", "Prefix")
    rules = examples["production"].one("HTTPRoute")["spec"]["rules"]
    types = {match["path"]["value"]: match["path"]["type"] for rule in rules for match in rule["matches"]}
    assert types.pop("/") == "Exact"
    assert types["/playground"] == "PathPrefix"
    assert set(types.values()) == {"PathPrefix"}


def test_each_autoscaler_has_a_deployment_whose_count_is_its_own(examples):
    made = examples["production"]
    scalers = [*made.of("HorizontalPodAutoscaler"), made.one("ScaledObject")]
    targets = [made.one("Deployment", scaler["spec"]["scaleTargetRef"]["name"]) for scaler in scalers]
    assert [target["spec"]["template"]["spec"]["containers"][0]["name"] for target in targets] == list(SERVICES)
    assert not any("replicas" in target["spec"] for target in targets)
    assert [scaler["spec"]["metrics"][0]["containerResource"]["container"] for scaler in scalers[:2]] == [*SERVICES[:2]]


def test_network_policies_open_only_the_paths_that_are_used(default):
    inner = {("gateway", "render", 9000), ("gateway", "worker", 9000), ("worker", "worker", 9000)}
    inner |= {("gateway", "redis", 6379), ("worker", "redis", 6379)}
    http = {(source, target, 8000) for source in (*SERVICES, "test", "stranger") for target in SERVICES}
    assert open_paths(default) == inner | http
    policy = yaml.safe_load(PRODUCTION.read_text())["networkPolicy"]
    assert open_paths(render({"networkPolicy": policy})) == inner | {("test", "gateway", 8000)}


def test_the_port_with_the_tenants_series_is_for_scrapers_and_on_no_outside_service(default, examples):
    assert settings(default.container("gateway")).metrics_port is None
    made = examples["production"]
    assert settings(made.container("gateway")).metrics_port == 9090
    assert [port["name"] for port in made.one("Service", "gateway")["spec"]["ports"]] == ["http"]
    rules = made.one("NetworkPolicy", "gateway")["spec"]["ingress"]
    scrapers = yaml.safe_load(PRODUCTION.read_text())["networkPolicy"]["scrapers"]
    assert [rule["from"] for rule in rules if {"port": 9090} in rule["ports"]] == [scrapers]


def test_a_meshs_tunnel_follows_every_allowed_path():
    probes = {"from": [{"ipBlock": {"cidr": "169.254.7.127/32"}}]}
    made = render({"networkPolicy": {"extraPorts": [15008], "ingress": [probes], "restrictEgress": True}})
    made.remove(peers := made.one("NetworkPolicy", "peers"))
    assert all({"port": 15008} in rule["ports"] for rule in (*peers["spec"]["ingress"], *peers["spec"]["egress"]))
    for spec in (policy["spec"] for policy in made.of("NetworkPolicy")):
        *own, last = spec["ingress"]
        assert last == probes
        assert all({"port": 15008} in rule["ports"] for rule in (*own, *spec.get("egress", [None])[1:]))


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("gatewya.replicas=2", "gatewya"),
        ("gateway.flags.max-num-queued-req=1", "max-num-queued-req"),
        ("render.flags.max-num-seqs=1", "max-num-seqs"),
        ("models.a.model=x,models.a.worker.flags.tensor-paralel-size=2", "tensor-paralel-size"),
        ("models.a.model=x,models.a.worker.resources.request.cpu=1", "request"),
        ("models.a.model=x,models.a.flags.max-model-len=long", "max-model-len"),
        ("models.a.worker.replicas=2", "model"),
        ("models.Chat_1.model=x", "Chat_1"),
        ("worker.flags.dtype=int4", "dtype"),
        ("worker.flags.tensor-parallel-size=0", "tensor-parallel-size"),
        ("worker.autoscaling.minReplicas=0", "minReplicas"),
        ("image.registry=https://example.com", "registry"),
        ("gateway.flags.api-key=secret", "api-key"),
        ("env.TERCET_PORT=1", "TERCET_PORT"),
        ("redis.url=redis://:secret@cache", "has a password in it"),
        ("redis.url=redis://cache,secrets.redisUrl.name=mine", "not both"),
        ("gateway.auth=false,secrets.tenants.name=mine", "gateway.auth is false"),
        (r"worker.resources.limits.nvidia\.com/gpu=2", "the flag tensor-parallel-size"),
        ("worker.replicas=2,worker.cache.persistent=true,worker.cache.accessMode=ReadWriteOnce", "cannot share"),
        ("worker.autoscaling.enabled=true", "needs monitoring.prometheusUrl"),
        ("render.autoscaling.enabled=true,render.autoscaling.maxReplicas=1", "minReplicas is above maxReplicas"),
        ("gateway.autoscaling.enabled=true,gateway.resources.requests=null", "needs resources.requests.cpu"),
        (
            "models.a.model=x,models.b.model=x,worker.autoscaling.enabled=true,monitoring.prometheusUrl=http://p",
            "cannot tell its work",
        ),
        ("httpRoute.enabled=true", "parentRefs"),
        ("ingress.enabled=true,ingress.tlsSecretName=tls", "needs ingress.host"),
        ("ingress.enabled=true", "Set ingress.tlsSecretName, or set allowPlainHttp"),
        ("gateway.service.type=LoadBalancer", "ssl-certfile and ssl-keyfile, or set allowPlainHttp"),
        ("gateway.service.type=NodePort", "ssl-certfile and ssl-keyfile, or set allowPlainHttp"),
        ("gateway.flags.allow-unauthenticated=true", "allow-unauthenticated"),
        (
            "generateSecretsOffline=false",
            "Set secrets.apiKey.name, secrets.grpcToken.name, secrets.redisPassword.name,",
        ),
        ("models.a.model=m,models.a.weight=10", "the weights of the versions of m add up to 10, not 100"),
        (f"{CANARY},models.b.weight=100", "models.b is a version of m, so models.a needs a weight too"),
        (f"{CANARY},models.a.weight=90", "add up to 90, not 100"),
        (f"{CANARY},models.a.weight=110,models.b.weight=-10", "/models/b/weight"),
        ("models.a.model=m,models.b.model=m,models.b.weight=100", "both served as m. Give one a served-model-name"),
        ("models.a.model=m,models.a.weight=100,redis.bundled=false", "Versions by weight need Redis"),
        ("generateSecretsOffline=false,secrets.apiKey.name=a,redis.bundled=false", "Set secrets.grpcToken.name,"),
    ],
)
def test_a_mistake_is_refused_by_name(setting, complaint):
    done = helm("template", CHART, *OFFLINE, "--set", setting)
    assert done.returncode == 1
    assert complaint in done.stderr
