"""`/openapi.json`: what FastAPI makes of the routes, with the errors, keys and media types that it cannot see."""

from typing import Any

from fastapi import FastAPI

from tercet_gateway.api.render.generate import amend_schemas
from tercet_gateway.protocol.schema import Json
from tercet_gateway.web.paths import is_anthropic, is_probe

_ERRORS = {
    "400": "The request is malformed, or breaks a rule",
    "401": "The key is missing or wrong",
    "403": "The key's tenant is not an admin",
    "404": "No such model or adapter is served, or no such object is stored",
    "408": "The body came too slowly",
    "409": "The change does not fit what is being served",
    "413": "The body is too large",
    "429": "The key's tenant has reached a limit",
    "500": "A worker failed, or something unexpected happened",
    "501": "The model does not serve this route",
    "503": "The queue is full, or the model is not ready",
    "507": "There is no room to store it",
}
_FEW_ERRORS = {
    "/v1/models": ["400", "401", "404"],
    "/v1/models/{model}": ["401", "404", "503"],
    "/v1/fleet": ["401", "403"],
}
_OTHER_MEDIA = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/inference/v1/generate"), "text/event-stream"),
    **dict.fromkeys(("/v1/responses", "/v1/responses/{response_id}", "/v1/messages"), "text/event-stream"),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), "text/*"),
    **dict.fromkeys(("/v1/embeddings", "/pooling", "/v1/files/{file_id}/content"), "application/octet-stream"),
}
_RETRY_AFTER = {"Retry-After": {"description": "Seconds to wait", "schema": {"type": "integer"}}}


class DocumentedApi(FastAPI):
    def openapi(self) -> Json:
        if "securitySchemes" not in (document := super().openapi())["components"]:
            settings = self.state.settings
            _amend(document, needs_key=bool(settings.api_key or settings.tenants_file))
        return document


def _amend(document: Json, *, needs_key: bool) -> None:
    components, schemas = document["components"], document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    text = {"type": "string"}
    schemas["Error"] = _object(
        error=_object(message=text, type=text, param={"type": ["string", "null"]}, code={"type": "integer"})
    )
    schemas["Unauthorized"] = _object(error={"const": "Unauthorized"})
    schemas["AnthropicError"] = _object(
        type={"const": "error"}, error=_object(type=text, message=text), request_id=text
    )
    amend_schemas(schemas)
    _loosen_unions(schemas)
    components["responses"] = {
        **{status: _error_response(status, "Unauthorized" if status == "401" else "Error") for status in _ERRORS},
        **{f"anthropic{status}": _error_response(status, "AnthropicError") for status in _ERRORS},
    }
    components["securitySchemes"] = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    document["security"] = [*([] if needs_key else [{}]), {"bearer": []}, {"apiKey": []}]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            _amend_operation(path, operation)


def _amend_operation(path: str, operation: Json) -> None:
    responses = operation["responses"]
    responses.pop("422", None)
    if is_probe(path):
        operation["security"] = []
        if path in ("/health", "/ping"):
            responses["503"] = {"description": "Not ready"}
        return
    changes_models = path.startswith("/v1/fleet/")
    is_possible = {"403": changes_models or path.endswith("_lora_adapter"), "409": changes_models}
    statuses = [status for status in _ERRORS if is_possible.get(status, True)]
    if path not in ("/v1/responses", "/v1/files", "/v1/batches"):
        statuses.remove("507")
    for status in _FEW_ERRORS.get(path, statuses):
        name = f"anthropic{status}" if is_anthropic(path) else status
        responses[status] = {"$ref": f"#/components/responses/{name}"}
    if path in _OTHER_MEDIA:
        responses["200"]["content"][_OTHER_MEDIA[path]] = {}


def _error_response(status: str, schema_name: str) -> Json:
    schema = {"$ref": f"#/components/schemas/{schema_name}"}
    response = {"description": _ERRORS[status], "content": {"application/json": {"schema": schema}}}
    return {**response, "headers": _RETRY_AFTER} if status in ("429", "503") else response


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _loosen_unions(node: Any) -> None:
    """pydantic writes `oneOf` for a union with a discriminator, though a value such as `[]` fits several branches."""
    if isinstance(node, dict) and "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _loosen_unions(child)
