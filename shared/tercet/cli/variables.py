"""Checks the `TERCET_*` variables before they are read, since a slip in one would silently leave a default in force."""

import difflib
import os
import re
from collections.abc import Collection

from tercet.runtime import settings
from tercet.runtime.errors import StartupError

PREFIX = "TERCET_"
_SERVICES = (
    settings.ServeSettings,
    settings.GatewaySettings,
    settings.RenderServerSettings,
    settings.WorkerServerSettings,
)
_CLIENT_FIELDS = "url", "bench_api_key", "bench_peer_api_key"
FIELDS = {name: field for service in _SERVICES for name, field in service.model_fields.items()}
"""Those of every service."""
# Services may share one environment, so each lets the others' variables pass.
_KNOWN = [f"{PREFIX}{name.upper()}" for name in (*FIELDS, *_CLIENT_FIELDS, "config")]
_SERVICE_LINK_NAME = re.compile(r"_SERVICE_(HOST|PORT)(_|$)|_PORT_\d+_(TCP|UDP|SCTP)(_|$)")
_SERVICE_LINK_URL = re.compile(r"(tcp|udp|sctp)://")
_UNSUPPORTED_VLLM = {"VLLM_USE_MODELSCOPE": "Tercet fetches from Hugging Face; download the model, and give its folder"}


def variable_name(field: str) -> str:
    return PREFIX + field.upper()


def from_environment() -> dict[str, str]:
    """In upper case, as they are read."""
    return {name.upper(): value for name, value in os.environ.items() if name.upper().startswith(PREFIX)}


def check(fields: Collection[str]) -> None:
    """`fields` are those that the variables will set, since no flag does."""
    _drop_service_links()
    found = from_environment()
    for name in sorted(found.keys() - _KNOWN):
        near = difflib.get_close_matches(name, _KNOWN, n=1, cutoff=0.85)
        raise StartupError(f"There is no variable {name}; {f'try {near[0]}' if near else 'unset it'}.")
    for field in sorted(settings.SECURITY_FIELDS.intersection(fields)):
        if not found.get(name := variable_name(field), "unset").strip():
            raise StartupError(f"{name} is empty, as a missing secret leaves it; give it a value, or unset it.")
    keyless = "api_key" in fields and "TERCET_API_KEY" not in found and "VLLM_API_KEY" not in os.environ
    for name, value in os.environ.items():
        if name in _UNSUPPORTED_VLLM and value.lower() in ("1", "true"):
            raise StartupError(f"{name} is refused: {_UNSUPPORTED_VLLM[name]}.")
        if keyless and re.fullmatch(r"VLLM_API_?KEYS?", name, re.IGNORECASE):
            raise StartupError(f"There is no variable {name}; try VLLM_API_KEY.")


def _drop_service_links() -> None:
    """Kubernetes makes variables for each Service. One named `tercet` gives TERCET_PORT=tcp://..., among others."""
    for name, value in list(os.environ.items()):
        is_url = name.endswith("_PORT") and _SERVICE_LINK_URL.match(value)
        if name.startswith(PREFIX) and (is_url or _SERVICE_LINK_NAME.search(name)):
            del os.environ[name]
