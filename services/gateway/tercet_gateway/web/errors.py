"""Errors as HTTP. The route decides which dialect's form they take."""

import logging
import math
import re
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tercet.runtime.errors import MalformedRequest, RequestError, RequestTimeout, TryLater, quoted
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.schema import Json
from tercet_gateway.web.paths import is_anthropic, route_of
from tercet_gateway.web.responses import json_response

_log = logging.getLogger(__name__)


def error_response(request: Request, error: RequestError) -> Response:
    if request.app.state.settings.log_error_stack:
        _log.warning("Answered %d: %r", error.status, error.message, exc_info=error)
    headers = {}
    if isinstance(error, TryLater):
        headers["Retry-After"] = str(max(1, math.ceil(error.retry_after_s)))
    elif isinstance(error, RequestTimeout):
        headers["Connection"] = "close"
    elif error.status == HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    elif error.status >= 500:  # OpenAI's and Anthropic's clients would send it twice more, to the same end
        headers["X-Should-Retry"] = "false"
    return json_response(_body(request, ErrorInfo.of(error)), error.status, headers)


def http_error_info(error: HTTPException) -> ErrorInfo:
    return ErrorInfo(error.detail, HTTPStatus(error.status_code).phrase, None, error.status_code)


def http_error_response(request: Request, error: HTTPException) -> Response:
    return json_response(_body(request, http_error_info(error)), error.status_code, dict(error.headers or {}))


def unauthorized(request: Request) -> Response:
    body: Json = {"error": "Unauthorized"}
    if _wants_anthropic_errors(request):
        body = ErrorInfo("The API key is missing or wrong.", "", None, 401).for_anthropic()
    return json_response(body, 401, {"WWW-Authenticate": "Bearer"})


def install(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(request, error)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        detail = error.errors()[0]
        # Names in angle brackets are the branches of a union, not places in the body.
        path = ".".join(f"{part!s:.100}" for part in detail["loc"] if not str(part).startswith("<"))
        return error_response(request, MalformedRequest(f"{path}: {_explain(detail)}.", param=path))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return http_error_response(request, error)

    @app.exception_handler(Exception)
    async def failed(request: Request, _: Exception) -> Response:
        _log.exception("A request failed unexpectedly")
        response = error_response(request, RequestError.unexpected())
        response.headers["Connection"] = "close"  # the exception goes on to uvicorn, which closes the connection
        return response


def _explain(detail: dict[str, Any]) -> str:
    """pydantic's own words for `schema.by_type` would name a function, and repeat a caller's text at any length."""
    if detail["type"] == "union_tag_invalid":
        kind, supported = detail["ctx"]["tag"].strip("<>"), re.findall(r"\w+", detail["ctx"]["expected_tags"])
        return f"the type {quoted(kind)} is not supported; the supported ones are {', '.join(supported)}"
    return "it must be an object with a type" if detail["type"] == "union_tag_not_found" else str(detail["msg"])


def _wants_anthropic_errors(request: Request) -> bool:
    route = route_of(request.scope)
    return is_anthropic(route) or (route.startswith("/v1/models") and "anthropic-version" in request.headers)


def _body(request: Request, error: ErrorInfo) -> Json:
    if _wants_anthropic_errors(request):
        return error.for_anthropic()
    if (route := route_of(request.scope)).startswith("/v1/responses"):
        return error.for_responses()
    return error.for_completions() if route == "/v1/completions" else error.for_openai()
