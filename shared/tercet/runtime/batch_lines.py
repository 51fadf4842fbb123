"""OpenAI's batch format: a request on each line of the input, and a result on each line of the output."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tercet.runtime.errors import quoted

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v2/embed"),
    *("/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/v1/decisions", "/v1/systemone"),
)
_STREAMING = "stream", "stream_options"


class Line(NamedTuple):
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    model: str = ""
    error: dict[str, str] | None = None  # why it cannot be sent

    def result_id(self, version: str) -> str:
        """It names the request and the model's version, so a result is taken over only while both are the same."""
        about = [self.custom_id, self.url, version, self.error]
        return "batch_req_" + hashlib.sha256(json.dumps(about).encode() + self.body).hexdigest()[:32]


class _BadLine(Exception):
    """Its arguments are a code and a message."""


def read_lines(path: Path) -> Iterator[Line]:
    """Blank lines are passed over, and a bad one carries its error."""
    seen: dict[str, int] = {}
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        yield from filter(None, (parse_line(text, number, seen) for number, text in enumerate(file, 1)))


def parse_line(text: str, number: int, seen: dict[str, int]) -> Line | None:
    """None if it is blank. `seen` has the number of the first line with each custom id."""
    if not (text := text.removeprefix("\ufeff").strip()):  # files that were joined have a mark each
        return None
    custom_id = None
    try:
        fields = _fields(text)
        custom_id = _custom_id(fields)
        if (first := seen.setdefault(custom_id, number)) != number:
            raise _BadLine("duplicate_custom_id", f"line {first} has the same custom_id")
        return Line(custom_id, *_request(fields))
    except _BadLine as bad:
        return Line(custom_id, error={"code": bad.args[0], "message": f"Line {number}: {bad.args[1]}."})


def _fields(text: str) -> dict[str, Any]:
    try:
        text.encode()
        fields = json.loads(text)
    except UnicodeEncodeError:
        raise _BadLine("invalid_json_line", "it is not UTF-8; save the file in that encoding") from None
    except json.JSONDecodeError as error:
        raise _BadLine("invalid_json_line", f"it is not JSON ({error.msg}, at column {error.colno})") from None
    except (ValueError, RecursionError):
        raise _BadLine("invalid_json_line", "it is nested too deeply, or has too long a number") from None
    if not isinstance(fields, dict):
        raise _BadLine("invalid_json_line", "it must be one JSON object")
    return fields


def _custom_id(fields: dict[str, Any]) -> str:
    if not isinstance(custom_id := fields.get("custom_id"), str):
        raise _BadLine("invalid_custom_id", "custom_id must be a string")
    return custom_id


def _request(fields: dict[str, Any]) -> tuple[str, bytes, str]:
    url, body = fields.get("url"), fields.get("body")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise _BadLine("invalid_method", "method must be POST")
    if url not in ROUTES:
        raise _BadLine("invalid_url", f"url {quoted(str(url))} is none of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        raise _BadLine("invalid_body", "body must be a JSON object")
    whole = {name: value for name, value in body.items() if name not in _STREAMING}
    text = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
    return url, text.encode(errors="backslashreplace"), str(body.get("model") or "")


def result(line: Line, result_id: str, response: dict[str, Any] | None) -> dict[str, Any]:
    """A refused request has an `error` too, as in vLLM, so one field tells every failure."""
    error = line.error
    if response and response["status_code"] != 200:
        found = response["body"].get("error") if isinstance(response["body"], dict) else None
        message = found.get("message") if isinstance(found, dict) else found
        error = {"code": f"http_{response['status_code']}", "message": str(message)}
    return {"id": result_id, "custom_id": line.custom_id, "response": response, "error": error}
