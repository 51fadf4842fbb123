"""Asks the hub for a file, and tells its failures apart."""

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

FAILURES = (httpx2.HTTPError, OSError)
"""What the hub's client raises."""


def _cause(error: BaseException) -> BaseException:
    """The client reports most failures as a file that is not in the cache."""
    return error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error


def _response(error: BaseException) -> httpx2.Response | None:
    return getattr(_cause(error), "response", None)


def _status(error: BaseException) -> int | None:
    return None if (response := _response(error)) is None else response.status_code


def is_absence(error: BaseException) -> bool:
    """A mirror on an object store answers 403 for a file that it lacks."""
    return _status(error) in (403, 404) and not isinstance(error, errors.GatedRepoError)


def is_refusal(error: BaseException) -> bool:
    """The hub works, and has no such file for this caller. Offline, it has none for anyone."""
    return _status(error) in (400, 401, 403, 404, 410) or isinstance(error, errors.OfflineModeIsEnabled)


def retry_after_s(error: BaseException) -> int | None:
    """How long the hub asks to be left alone."""
    if (response := _response(error)) is None:
        return None
    if (seconds := response.headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    return limit.reset_in_seconds if (limit := parse_ratelimit_headers(response.headers)) else None


def describe_failure(error: BaseException) -> str:
    """Ends a sentence that starts with "the hub"."""
    cause, status = _cause(error), _status(error)
    if status:
        return f"answers {status} {httpx2.codes.get_reason_phrase(status)}".strip()
    if isinstance(cause, httpx2.TimeoutException):
        return "does not answer"
    if isinstance(cause, errors.FileMetadataError):
        return "does not answer as a hub does"
    return f"cannot be reached ({type(cause).__name__})"


def read(name: str, file: str, revision: str | None, limit: int, timeout_s: float) -> tuple[bytes, str | None]:
    """A file's first `limit` bytes and its commit, without the cache, and without the client's long retries."""
    url, content = hf.hf_hub_url(name, file, revision=revision), bytearray()
    with hf.get_session().stream("GET", url, headers=build_hf_headers(), timeout=timeout_s) as response:
        for piece in response.raise_for_status().iter_bytes():
            content += piece
            if len(content) >= limit:
                break
    del content[limit:]
    return bytes(content), [*response.history, response][0].headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
