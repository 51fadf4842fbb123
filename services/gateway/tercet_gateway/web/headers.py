"""Headers that change a request or its reply."""

import contextlib
import json

from fastapi import Request
from starlette.types import Scope

from tercet.runtime.errors import InvalidRequest
from tercet.v1.worker_pb2 import Load
from tercet_gateway.catalog.catalog import VersionHints
from tercet_gateway.protocol.fields import MAX_REQUEST_ID
from tercet_gateway.protocol.request import Overrides
from tercet_gateway.protocol.schema import INT32

VERSION_HEADER = b"x-model-version"
_SESSION_HEADERS = b"x-session-id", b"x-claude-code-session-id", b"session-id", b"session_id"


def overrides(request: Request) -> Overrides:
    if len(request_id := request.headers.get("x-request-id", "")) > MAX_REQUEST_ID:
        raise InvalidRequest(f"X-Request-Id is longer than {MAX_REQUEST_ID} characters.")
    if (priority := request.headers.get("x-vllm-priority")) is None:
        return Overrides(request_id)
    with contextlib.suppress(ValueError):
        if INT32[0] <= int(priority) <= INT32[1]:
            return Overrides(request_id, int(priority))
    raise InvalidRequest("X-Vllm-Priority must be a 32-bit integer.")


def version_hints(scope: Scope) -> VersionHints:
    """The sessions' headers are vLLM's, Claude Code's and Codex's."""
    headers = dict(scope["headers"])
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), b"")
    return VersionHints(headers.get(VERSION_HEADER, b"").decode(errors="replace"), session.decode("latin-1"))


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
