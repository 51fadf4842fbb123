"""What a request's path says about it."""

from starlette.types import Scope


def route_of(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope["root_path"])


def is_probe(route: str) -> bool:
    return route in ("/health", "/ping", "/live", "/version", "/load", "/metrics")


def is_anthropic(route: str) -> bool:
    return route == "/v1/messages" or route.startswith("/v1/messages/")
