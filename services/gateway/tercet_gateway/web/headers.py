"""Headers that change a request or its reply."""

import json
import secrets

from fastapi import Request

from tercet.runtime.errors import InvalidRequest
from tercet.v1.worker_pb2 import Load
from tercet_gateway.fields import MAX_REQUEST_ID, RequestFields
from tercet_gateway.schema import INT32


def reply_id(prefix: str, request: Request, fields: RequestFields) -> str:
    given = request.headers.get("x-request-id", "")
    if len(given) > MAX_REQUEST_ID:
        raise InvalidRequest(f"X-Request-Id is longer than {MAX_REQUEST_ID} characters.")
    return prefix + (given or fields.request_id or secrets.token_hex(8))


def priority(request: Request, fields: RequestFields) -> int:
    try:
        value = int(request.headers.get("x-vllm-priority", fields.priority))
    except ValueError:
        value = None
    if value is None or not INT32[0] <= value <= INT32[1]:
        raise InvalidRequest("X-Vllm-Priority must be a 32-bit integer.")
    return value


def load_metrics(request: Request, load: Load) -> dict[str, str]:
    """The ORCA header, for balancers that ask for it."""
    metrics = {"kv_cache_usage_perc": load.kv_cache_usage, "num_requests_waiting": float(load.num_waiting)}
    match request.headers.get("endpoint-load-metrics-format", "").upper():
        case "TEXT":
            pairs = (f"named_metrics.{name}={value}" for name, value in metrics.items())
            return {"endpoint-load-metrics": f"TEXT {', '.join(pairs)}"}
        case "JSON":
            return {"endpoint-load-metrics": f"JSON {json.dumps({'named_metrics': metrics})}"}
    return {}
