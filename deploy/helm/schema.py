"""Writes the chart's values.schema.json. Run it after a change to values.yaml's keys or to the settings."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from tercet.runtime import settings

Schema = dict[str, Any]

PATH = Path(__file__).parent / "tercet" / "values.schema.json"
SET_BY_THE_CHART = {
    *("model", "port", "http_port", "render", "workers", "tenants_file", "fleet_file"),
    *("api_key", "grpc_token", "redis_url", "redis_password", "allow_unauthenticated", "expected_models"),
    *("node_rank", "headless", "master_addr", "master_port"),
}

TEXT: Schema = {"type": "string"}
BOOLEAN: Schema = {"type": "boolean"}
# Kubernetes' own types, whose insides are for the API server to check.
OBJECT: Schema = {"type": "object"}
OBJECTS: Schema = {"type": "array", "items": OBJECT}
LABELS: Schema = {"type": "object", "additionalProperties": {"type": ["string", "null"]}}
QUANTITY: Schema = {"type": "string", "pattern": r"^[0-9.]+([kMGT]|[KMGT]i)$"}
POSITIVE: Schema = {"type": "number", "exclusiveMinimum": 0}


def section(*required: str, **properties: Schema) -> Schema:
    schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | ({"required": list(required)} if required else {})


def whole(least: int) -> Schema:
    return {"type": "integer", "minimum": least}


def matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": pattern}


def listed(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def one_of(*choices: str) -> Schema:
    return {"enum": list(choices)}


def ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def flag(field: FieldInfo) -> Schema:
    adapter: TypeAdapter[Any] = TypeAdapter(field.rebuild_annotation())

    def takes(value: object) -> bool:
        try:
            adapter.validate_python(value)
        except ValidationError:
            return False
        return True

    found = adapter.json_schema()
    found = found.get("anyOf", [found])[0]  # the other is null
    if choices := found.get("enum") or ([found["const"]] if "const" in found else None):
        return {"enum": [*choices, None]}
    bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "items")
    schema, kinds = {key: found[key] for key in bounds if key in found}, [found["type"]]
    if found["type"] == "array":  # or words between commas
        schema["pattern"] = r"^[^\[,]"
    elif found["type"] == "number":  # `--set` takes 0.9 for text
        schema["pattern"] = r"^[0-9]+\.[0-9]+$"
    elif found["type"] == "integer" and (takes("8k") or takes("8M")):
        schema["pattern"] = r"^([0-9.]+[kmgtKMGT]" + ("|auto" if takes("auto") else "") + ")$"
    return {"type": [*kinds, *(["string"] if "pattern" in schema else []), "null"], **schema}


def flags(service: type[settings.ServiceSettings], without: Collection[str] = ()) -> Schema:
    names = sorted(service.model_fields.keys() - SET_BY_THE_CHART - set(without))
    return section(**{name.replace("_", "-"): flag(service.model_fields[name]) for name in names})


def build() -> Schema:
    amounts = {"type": ["object", "null"], "additionalProperties": {"type": ["string", "number", "null"]}}
    pod = {
        "image": TEXT,
        "resources": section(requests=amounts, limits=amounts, claims=OBJECTS),
        **dict.fromkeys(("podLabels", "podAnnotations", "nodeSelector"), LABELS),
        "tolerations": OBJECTS,
        "affinity": OBJECT,
        "priorityClassName": TEXT,
    }
    workload = pod | {
        "replicas": {"type": ["integer", "null"], "minimum": 0},
        "startupSeconds": whole(1),
        "preStopSeconds": whole(0),
        "minReadySeconds": whole(0),
        "strategy": section(type=one_of("RollingUpdate", "Recreate"), rollingUpdate=OBJECT),
        "disruptionBudget": section(
            enabled=BOOLEAN, maxUnavailable={"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+%$"}
        ),
        "env": ref("env"),
        **dict.fromkeys(("volumes", "volumeMounts", "topologySpreadConstraints"), OBJECTS),
        "runtimeClassName": TEXT,
    }
    behavior = section(scaleUp=OBJECT, scaleDown=OBJECT)
    scaling = {"enabled": BOOLEAN, "minReplicas": whole(1), "maxReplicas": whole(1), "behavior": behavior}
    by_cpu = section(**scaling, cpuUtilization=whole(1))
    variable = section("valueFrom", valueFrom=OBJECT) | {"type": ["object", "string", "number", "boolean", "null"]}
    claim = {
        "claimName": TEXT,
        "persistent": BOOLEAN,
        "size": QUANTITY,
        "storageClassName": TEXT,
        "accessMode": one_of("ReadWriteMany", "ReadWriteOnce", "ReadWriteOncePod"),
    }
    worker = workload | {
        "flags": ref("workerFlags"),
        "profile": one_of("cpu", "gpu"),
        "gpuResource": matching(r"^[^/]+/[^/]+$"),
        "shmSize": QUANTITY,
        "cache": section(**claim),
    }
    definitions = {
        "env": {
            "type": "object",
            "description": "TERCET_* variables are set through `flags` and `secrets`.",
            "propertyNames": {"not": {"pattern": "^TERCET_"}},
            "additionalProperties": variable,
        },
        "secret": section("key", name=TEXT, key=matching(r"^[-._a-zA-Z0-9]+$")),
        "render": section(
            **workload, flags=flags(settings.RenderServerSettings, ["served_model_name"]), autoscaling=by_cpu
        ),
        "workerFlags": flags(settings.WorkerServerSettings, ["served_model_name"]),
        "worker": section(
            **worker,
            autoscaling=section(**scaling, queuedPerWorker=POSITIVE, runningPerWorker=POSITIVE),
            kvCacheDir=section(
                **claim | {"size": matching(f"^$|{QUANTITY['pattern']}")}, fillPercent=whole(1) | {"maximum": 94}
            ),
        ),
        "prefill": section(**worker, enabled=BOOLEAN, autoscaling=section(**scaling, tokensPerWorker=whole(1))),
    }
    model = section(
        "model",
        model={"type": "string", "minLength": 1},
        weight={"type": ["number", "string", "null"], "minimum": 0, "maximum": 100, "pattern": r"^[0-9]+\.[0-9]+$"},
        flags=flags(settings.ModelSettings, settings.ServiceSettings.model_fields),
        volumes=OBJECTS,
        volumeMounts=OBJECTS,
        render=ref("render"),
        worker=ref("worker"),
        prefill=ref("prefill"),
    )
    secrets = "apiKey", "grpcToken", "redisPassword", "redisUrl", "hfToken", "tenants"
    values = section(
        image=section(
            "registry",
            registry=matching(r"^[^/:\s]+(:[0-9]+)?(/[^:\s]*)?$"),
            tag=TEXT,
            pullPolicy=one_of("IfNotPresent", "Always", "Never"),
            pullSecrets=listed(TEXT),
        ),
        models={
            "type": "object",
            "propertyNames": {"pattern": "^[a-z0-9]([-a-z0-9]{0,18}[a-z0-9])?$"},
            "additionalProperties": model | {"type": ["object", "null"]},
        },
        flags=flags(settings.ServiceSettings, ["shutdown_timeout"]),  # each service has a default for that one
        env=ref("env"),
        secrets=section(**dict.fromkeys(secrets, ref("secret"))),
        generateSecretsOffline=BOOLEAN,
        allowPlainHttp=BOOLEAN,
        gateway=section(
            **workload,
            flags=flags(settings.GatewaySettings),
            autoscaling=by_cpu,
            auth=BOOLEAN,
            service=section(
                type=one_of("ClusterIP", "NodePort", "LoadBalancer"),
                port=whole(1) | {"maximum": 65535},
                annotations=LABELS,
            ),
        ),
        render=ref("render"),
        worker=ref("worker"),
        prefill=ref("prefill"),
        redis=section(
            **pod,
            url=matching(r"^(rediss?(\+sentinel)?://.+)?$"),
            bundled=BOOLEAN,
            volume=section(claimName=TEXT, persistent=BOOLEAN, size=QUANTITY, storageClassName=TEXT),
        ),
        publicPaths=listed(matching("^/")) | {"minItems": 1},
        ingress=section(enabled=BOOLEAN, className=TEXT, host=TEXT, tlsSecretName=TEXT, annotations=LABELS),
        httpRoute=section(
            enabled=BOOLEAN,
            parentRefs=OBJECTS,
            hostnames=listed(TEXT),
            timeout=matching(r"^([0-9]{1,5}(h|m|s|ms)){1,4}$"),
            annotations=LABELS,
        ),
        networkPolicy=section(
            enabled=BOOLEAN,
            clients=OBJECTS,
            scrapers=OBJECTS,
            extraPorts=listed(whole(1) | {"maximum": 65535}),
            ingress=OBJECTS,
            restrictEgress=BOOLEAN,
            egress=OBJECTS,
        ),
        monitoring=section(
            serviceMonitors=section(enabled=BOOLEAN, interval=matching(r"^[0-9]+[smh]$"), labels=LABELS),
            alerts=section(enabled=BOOLEAN, firstTokenSeconds=POSITIVE, labels=LABELS),
            dashboard=section(enabled=BOOLEAN, labels=LABELS),
            prometheusUrl=matching(r"^(https?://.+)?$"),
            prometheusAuthenticationRef=section(name=TEXT, kind=TEXT),
            prometheusMetadata=LABELS,
            selector=TEXT,
        ),
        serviceAccount=section(name=TEXT, annotations=LABELS),
        podSecurityContext=OBJECT,
        securityContext=OBJECT,
        commonLabels=LABELS,
        fullnameOverride=matching(r"^([a-z]([-a-z0-9]{0,24}[a-z0-9])?)?$"),
        **{"global": OBJECT},  # which Helm gives to every subchart
    )
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "$comment": "Written by deploy/helm/schema.py."}
    return header | values | {"definitions": definitions}


def dump(node: Any, indent: str = "") -> str:
    """JSON with whatever fits on one line left there, so that a flag is a line of a diff."""
    if len(flat := json.dumps(node)) <= 110 or not isinstance(node, dict):
        return flat
    lines = [f"{indent}  {json.dumps(key)}: {dump(value, indent + '  ')}" for key, value in node.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    PATH.write_text(dump(build()) + "\n")
