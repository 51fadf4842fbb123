"""Every way in which a request, or a start, can fail. `rpc` maps these to gRPC and the gateway to HTTP."""

from typing import ClassVar


class StartupError(Exception):
    """A service cannot start. The message is one sentence that says what to do."""


class RequestError(Exception):
    """A request failed. The message goes to the caller, so it holds no paths, addresses or tracebacks."""

    status: ClassVar[int] = 500
    type: ClassVar[str] = "InternalServerError"

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    @staticmethod
    def unexpected() -> "RequestError":
        """In place of an exception whose own message may hold what callers must not see."""
        return RequestError("The server failed unexpectedly; its log has the cause.")


class InvalidRequest(RequestError):
    """A well-formed request that breaks a rule."""

    status = 400
    type = "BadRequestError"


class PromptTooLong(InvalidRequest):
    """Clients shorten their history when a refusal has the words that vLLM or Anthropic use, so this has both."""

    @classmethod
    def of(
        cls,
        context_len: int,
        size: str,
        *,
        param: str | None,
        advice: str = "shorten it, or set truncate_prompt_tokens",
    ) -> "PromptTooLong":
        limit = f"This model's maximum context length is {context_len} tokens, the reply included"
        return cls(f"{limit}. The prompt is too long: {size}; {advice}.", param=param)


class MalformedRequest(RequestError):
    """Not JSON, or not of the route's schema."""

    status = 400
    type = "Bad Request"


class RequestTimeout(RequestError):
    """The client sent its body too slowly."""

    status = 408
    type = "Request Timeout"


class BodyTooLarge(RequestError):
    status = 413
    type = "Content Too Large"

    @classmethod
    def over(cls, limit: int) -> "BodyTooLarge":
        return cls(f"The body is larger than {limit} bytes (--max-body-bytes).", param="body")


class AdapterRefused(RequestError):
    """An adapter cannot be loaded or unloaded under that name."""

    status = 400
    type = "InvalidUserInput"


class NotFound(RequestError):
    """No model, adapter or stored object has that name or path."""

    status = 404
    type = "NotFoundError"


class Conflict(RequestError):
    """The change does not fit what is being served."""

    status = 409
    type = "Conflict"


class Unsupported(RequestError):
    """The model does not serve this route."""

    status = 501
    type = "NotImplementedError"


class StorageFull(RequestError):
    status = 507
    type = "Insufficient Storage"


class TryLater(RequestError):
    """Nothing is wrong with the request."""

    def __init__(self, message: str, *, param: str | None = None, retry_after_s: float = 1) -> None:
        super().__init__(message, param=param)
        self.retry_after_s = retry_after_s


class Unavailable(TryLater):
    """The fleet cannot take it now; another may."""

    status = 503
    type = "Service Unavailable"


class RateLimited(TryLater):
    """Its tenant has reached a limit."""

    status = 429
    type = "RateLimitError"


def quoted(text: str, limit: int = 100) -> str:
    """A caller's text, made short and harmless enough for a message or a log."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
