"""The JSON that each dialect writes an error as."""

from typing import NamedTuple, Self

from tercet.runtime import logs
from tercet.runtime.errors import PromptTooLong, RequestError
from tercet_gateway.protocol.schema import Json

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


class ErrorInfo(NamedTuple):
    message: str
    type: str
    param: str | None
    code: int
    named_code: str | None = None  # which the Responses API has in place of the status

    @classmethod
    def of(cls, error: RequestError) -> Self:
        named_code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return cls(error.message, error.type, error.param, error.status, named_code)

    def for_openai(self) -> Json:
        return {"error": self._fields_for_openai()}

    def for_completions(self) -> Json:
        """ktransformers' clients read the fields at the top level."""
        return {**self.for_openai(), "object": "error", **self._fields_for_openai()}

    def for_responses(self) -> Json:
        own = {"param": _IN_RESPONSES.get(self.param, self.param), "code": self.named_code or self.code}
        return {"error": self._fields_for_openai() | own}

    def for_anthropic(self) -> Json:
        error = {"type": _ANTHROPIC_TYPES.get(self.code, "invalid_request_error"), "message": self.message}
        return {"type": "error", "error": error, "request_id": logs.request_id.get()}

    def _fields_for_openai(self) -> Json:
        return {"message": self.message, "type": self.type, "param": self.param, "code": self.code}
