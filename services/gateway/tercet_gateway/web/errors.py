"""Errors as HTTP. This is the only place that knows the envelopes."""

import logging
import math
import re
from http import HTTPStatus
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from tercet.runtime import logs
from tercet.runtime.errors import MalformedRequest, RequestError, RequestTimeout, TryLater, quoted

_log = logging.getLogger(__name__)
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    501: "api_error",
    503: "overloaded_error",
}
_IN_RESPONSES: dict[str | None, str] = {"messages": "input", "reasoning_effort": "reasoning.effort"}


def route_of(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope["root_path"])


def is_anthropic(route: str) -> bool:
    return route == "/v1/messages" or route.startswith("/v1/messages/")


def envelope(request: Request, error: RequestError) -> dict[str, Any]:
    return _envelope(request, error.message, error.type, error.param, error.status)


def unexpected() -> RequestError:
    """For an exception that is being handled."""
    _log.exception("A request failed unexpectedly")
    return RequestError.unexpected()


def error_response(request: Request, error: RequestError) -> Response:
    if request.app.state.settings.log_error_stack:
        _log.warning("Answered %d: %r", error.status, error.message, exc_info=error)
    headers = {}
    if isinstance(error, TryLater):
        headers["Retry-After"] = str(max(1, math.ceil(error.retry_after_s)))
    elif isinstance(error, RequestTimeout):
        headers["Connection"] = "close"
    elif error.status >= 500:  # OpenAI's and Anthropic's clients would send it twice more, to the same end
        headers["X-Should-Retry"] = "false"
    return json_response(envelope(request, error), error.status, headers)


def http_error_response(request: Request, error: HTTPException) -> Response:
    body = _envelope(request, error.detail, HTTPStatus(error.status_code).phrase, None, error.status_code)
    return json_response(body, error.status_code, dict(error.headers or {}))


def unrouted_body(error: HTTPException) -> bytes:
    """For a request that was refused before its route was known."""
    return orjson.dumps({"error": _fields(error.detail, HTTPStatus(error.status_code).phrase, None, error.status_code)})


def unauthorized(request: Request) -> Response:
    body: dict[str, Any] = {"error": "Unauthorized"}
    if _wants_anthropic_errors(request):
        body = _envelope(request, "The API key is missing or wrong.", "", None, 401)
    return json_response(body, 401, {"WWW-Authenticate": "Bearer"})


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def install(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(request, error)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        # Names in angle brackets are the branches of a union, not places in the body.
        path = ".".join(f"{part!s:.100}" for part in fault["loc"] if not str(part).startswith("<"))
        return error_response(request, MalformedRequest(f"{path}: {_explain(fault)}.", param=path))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return http_error_response(request, error)

    @app.exception_handler(Exception)
    async def failed(request: Request, _: Exception) -> Response:
        response = error_response(request, unexpected())
        response.headers["Connection"] = "close"  # the exception goes on to uvicorn, which closes the connection
        return response


def _explain(fault: dict[str, Any]) -> str:
    """pydantic's own words for `schema.by_type` would name a function, and repeat a caller's text at any length."""
    if fault["type"] == "union_tag_invalid":
        kind, supported = fault["ctx"]["tag"].strip("<>"), re.findall(r"\w+", fault["ctx"]["expected_tags"])
        return f"the type {quoted(kind)} is not supported; the supported ones are {', '.join(supported)}"
    return "it must be an object with a type" if fault["type"] == "union_tag_not_found" else str(fault["msg"])


def _wants_anthropic_errors(request: Request) -> bool:
    route = route_of(request.scope)
    return is_anthropic(route) or (route.startswith("/v1/models") and "anthropic-version" in request.headers)


def _fields(message: str, kind: str, param: str | None, status: int) -> dict[str, Any]:
    return {"message": message, "type": kind, "param": param, "code": status}


def _envelope(request: Request, message: str, kind: str, param: str | None, status: int) -> dict[str, Any]:
    if _wants_anthropic_errors(request):
        error = {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
        return {"type": "error", "error": error, "request_id": logs.request_id.get()}
    if (route := route_of(request.scope)).startswith("/v1/responses"):
        param = _IN_RESPONSES.get(param, param)
    fields = _fields(message, kind, param, status)
    if route == "/v1/completions":  # ktransformers' clients read the fields at the top level
        return {"error": fields, "object": "error", **fields}
    return {"error": fields}
