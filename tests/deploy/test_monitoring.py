"""Alerts, dashboard and scalers, evaluated by promtool over real scrapes and over made-up trouble."""

import json
import re
import subprocess

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chart import render, selects

METRIC = re.compile(r"\b(?:vllm|tercet):\w+")
OURS = 'namespace="serving",job="llm-tercet-gateway"'


@pytest.fixture(scope="module")
def rules(node):
    (group,) = node.manifests.one("PrometheusRule")["spec"]["groups"]
    return group["rules"]


@pytest.fixture(scope="module")
def dashboard(node):
    (text,) = node.manifests.one("ConfigMap", "-dashboard")["data"].values()
    return json.loads(text)


@pytest.fixture(scope="module")
def scalers(node):
    triggers = node.manifests.one("ScaledObject")["spec"]["triggers"]
    return {trigger["name"]: trigger["metadata"]["query"] for trigger in triggers}


@pytest.fixture(scope="module")
def role_scalers():
    model = {"model": "quick", "worker": {"autoscaling": {"enabled": True}}, "prefill": {"enabled": True}}
    made = render({"models": {"chat": model}, "monitoring": {"prometheusUrl": "http://prometheus:9090"}})
    triggers = [trigger for scaler in made.of("ScaledObject") for trigger in scaler["spec"]["triggers"]]
    return {trigger["name"]: trigger["metadata"]["query"] for trigger in triggers}


@pytest.fixture(scope="module")
def panels(dashboard):
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    return [query.replace("$__rate_interval", "5m").replace("$model", "quick") for query in queries]


@pytest.fixture(scope="module")
def scrape(node, api):
    """After some traffic, what the ServiceMonitors would collect, with the labels that the operator adds."""
    body = {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
    trial = [api.post("/v1/completions", json=body, headers={"Authorization": "Bearer trial-key"}) for _ in range(3)]
    assert (trial[0].status_code, trial[-1].status_code) == (200, 429)
    samples = {}
    for monitor in node.manifests.of("ServiceMonitor"):
        (endpoint,) = monitor["spec"]["endpoints"]
        services = [s for s in node.manifests.of("Service") if selects(monitor["spec"]["selector"]["matchLabels"], s)]
        ((service, port),) = [
            (s["metadata"], port["port"])
            for s in services
            for port in s["spec"]["ports"]
            if port["name"] == endpoint["port"]
        ]
        job = service["labels"].get(monitor["spec"].get("jobLabel"), service["name"])
        target = {"job": job, "namespace": service["namespace"]}
        response = httpx.get(node.resolve(f"http://{service['name']}:{port}{endpoint['path']}"), trust_env=False)
        samples[series("up", target)] = 1
        for family in text_string_to_metric_families(response.raise_for_status().text):
            samples |= {series(sample.name, sample.labels | target): sample.value for sample in family.samples}
    return samples


@pytest.fixture
def promtool(tmp_path, rules):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "tercet", "rules": rules}]}))

    def run(*arguments):
        done = subprocess.run(["promtool", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def expect(inputs, answers, at="5m"):
        """`inputs` are series in promtool's notation, a minute apart. Each query must give its one number."""
        checks = [
            {"expr": query, "eval_time": at, "exp_samples": [{"labels": "{}", "value": value}]}
            for query, value in answers.items()
        ]
        test = {"interval": "1m", "promql_expr_test": checks}
        test["input_series"] = [{"series": name, "values": values} for name, values in inputs.items()]
        (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
        run("test", "rules", "test.yaml")

    run.expect = expect
    return run


def series(name, labels):
    return name + "{" + ",".join(f"{label}={json.dumps(value)}" for label, value in labels.items()) + "}"


def test_the_alerts_pass_promtool(promtool):
    assert "SUCCESS: 9 rules found" in promtool("check", "rules", "--lint-fatal", "rules.yaml")


def test_every_metric_that_is_named_is_in_a_real_scrape(rules, dashboard, scalers, role_scalers, scrape):
    scraped = {name.partition("{")[0] for name in scrape if 'job="llm-tercet-gateway"' in name}
    for source, least in ((rules, 9), (dashboard, 15), (scalers, 3), (role_scalers, 5)):
        named = set(METRIC.findall(json.dumps(source)))
        assert len(named) >= least
        assert named - scraped == set()


def test_the_monitor_sees_tenants_and_a_stranger_does_not(api, scrape):
    assert any('tenant="trial"' in name for name in scrape)
    assert "trial" not in api.get("/metrics", headers={"Authorization": ""}).raise_for_status().text


def test_every_panel_and_scaler_gets_an_answer_from_a_real_scrape(promtool, panels, scalers, role_scalers, scrape):
    rising = {
        name: f"{value:f}+{value:f}x5" for name, value in scrape.items() if METRIC.match(name) or name[:3] == "up{"
    }
    queries = *panels, *scalers.values(), *role_scalers.values()
    promtool.expect(rising, {f"count({query}) > bool 0": 1 for query in queries})


def test_legends_name_labels_that_their_queries_keep(dashboard):
    for target in (target for panel in dashboard["panels"] for target in panel.get("targets", ())):
        kept = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"])))) - {"le"}
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == kept, target


def test_the_scalers_add_up_gateways_and_workers_for_their_own_model_alone(promtool, scalers):
    inputs = {}
    for scale, labels in (
        (1, f'{OURS},pod="a",model_name="quick"'),
        (10, f'{OURS},pod="b",model_name="quick"'),
        (100, f'{OURS},pod="a",model_name="other"'),
        (1000, 'namespace="elsewhere",job="llm-tercet-gateway",model_name="quick"'),
    ):
        inputs[f"tercet:backlog_sequences{{{labels}}}"] = f"{5 * scale}+0x5"
        for engine in "01":
            inputs[f'vllm:num_requests_waiting{{{labels},engine="{engine}"}}'] = f"{scale}+0x5"
            inputs[f'vllm:num_requests_running{{{labels},engine="{engine}"}}'] = f"{3 * scale}+0x5"
    promtool.expect(inputs, {scalers["queued"]: 77, scalers["running"]: 66})


@pytest.mark.parametrize(
    ("decoding", "waiting", "being_read", "unread", "answers"),
    [
        (30, 7, 0, 0, {"running": 60, "queued": 14, "tokens": 0}),
        (30, 7, 1, 0, {"running": 62, "queued": 12, "tokens": 2000}),
        (30, 0, 1, 500, {"running": 62, "queued": 0, "tokens": 1_002_000}),
    ],
)
def test_a_queue_for_prefill_workers_adds_no_decode_worker(
    promtool, role_scalers, decoding, waiting, being_read, unread, answers
):
    """The counts are of each of two gateways."""
    inputs = {}
    for pod in "ab":
        labels, remote = f'{OURS},pod="{pod}",model_name="quick"', being_read + unread
        inputs |= {
            f'vllm:num_requests_running{{{labels},engine="0"}}': decoding + remote,
            f'vllm:num_requests_waiting{{{labels},engine="0"}}': waiting,
            f'vllm:num_requests_running{{{labels},engine="1"}}': being_read,
            f'vllm:num_requests_waiting{{{labels},engine="1"}}': unread,
            f"tercet:backlog_sequences{{{labels}}}": 0,
            f"tercet:prefill_sequences{{{labels}}}": remote,
            f"tercet:prefill_tokens{{{labels}}}": 1000 * remote,
        }
    inputs |= {name.replace("quick", "other"): 9 for name in inputs}
    expected = {role_scalers[name]: answer for name, answer in answers.items()}
    promtool.expect({name: f"{value}+0x5" for name, value in inputs.items()}, expected)


@pytest.mark.parametrize(
    ("alert", "changed", "values"),
    [
        (None, "nothing", ""),
        ("TercetGatewayDown", "up{", "0+0x45"),
        ("TercetModelDown", r"tercet:workers{", "0+0x45"),
        ("TercetModelDown", r"tercet:renders{", "0+0x45"),
        (None, r"tercet:workers{", "1+0x37 0+0x7"),
        ("TercetErrors", r'.*status="500"', "0+10x45"),
        (None, r'.*status="501"', "0+10x45"),
        ("TercetQueueFull", r"vllm:admission_rejections_total{", "0+1x45"),
        ("TercetSlowFirstToken", r'vllm:time_to_first_token_seconds_bucket{.*le="([2-9]\d\.|\d{3}|\+Inf)', "0+60x45"),
        ("TercetWorkersFailing", r"tercet:failovers_total{", "0+1x45"),
        (None, r"tercet:failovers_total{", "0+0x20 16+0x24"),
        ("TercetTenantsFileStale", r"tercet:tenants_file_stale{", "1+0x45"),
        ("TercetVersionsMixed", r"tercet:standby_workers{", "1+0x45"),
        ("TercetRedisDown", r"tercet:redis_up{", "0+0x45"),
    ],
)
def test_each_trouble_fires_its_own_alert_and_no_other(promtool, rules, scrape, alert, changed, values):
    """The fleet is the real scrape, held still, but for steady traffic and the series that the case changes."""
    named = {"up", *METRIC.findall(json.dumps(rules))}
    inputs = {name: f"{value:f}+0x45" for name, value in scrape.items() if name.partition("{")[0] in named}
    for status, rate in (("200", 60), ("500", 0), ("501", 0)):
        inputs[f'tercet:http_responses_total{{{OURS},route="made-up",status="{status}"}}'] = f"0+{rate}x45"
    inputs |= {name: values for name in inputs if re.match(changed, name)}
    if changed == "up{":  # a scrape that fails brings nothing else
        inputs = {name: values for name in inputs if name.startswith(changed)}
    firing = {
        f'count(ALERTS{{alertstate="firing",alertname="{rule["alert"]}"}}) or vector(0)': int(rule["alert"] == alert)
        for rule in rules
    }
    promtool.expect(inputs, firing, at="40m")
