"""Routes that take a multipart form with one file."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack
from typing import Any

from fastapi import Request
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from tercet.runtime.errors import BodyTooLarge, MalformedRequest, Unavailable
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.body_route import BodyRoute, pieces_of

MULTIPART = "multipart/form-data"
_MAX_FIELDS, _MAX_FIELD_BYTES = 64, 64 << 10
_MAX_UPLOADS_BYTES = 256 << 20
"""Of all requests together, each of which is held about twice. A file that is alone may be larger."""
_LISTS = "include", "timestamp_granularities"


class FormRoute(BodyRoute):
    async def read(self, http: Request, held: ExitStack) -> Any:
        if http.headers.get("content-type", "").partition(";")[0].strip().lower() != MULTIPART:
            raise MalformedRequest(f"Content-Type must be {MULTIPART}.")
        if http.headers.get("content-encoding", "identity").lower() != "identity":
            raise MalformedRequest("A form cannot have a Content-Encoding.")
        parser = MultiPartParser(
            http.headers, _counted(http, held), max_files=1, max_fields=_MAX_FIELDS, max_part_size=_MAX_FIELD_BYTES
        )
        parser.spool_max_size = 1 << 40  # it is needed in memory anyway
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise MalformedRequest(f"The body is not a valid form: {str(error).rstrip('.')}.", param="body") from None
        try:
            return self.validate(await _fields(form))
        finally:
            await form.close()


async def _counted(http: Request, held: ExitStack) -> AsyncGenerator[bytes, None]:
    """The body counts towards the gateway's uploads from its first byte until its request ends."""
    gateway = get_pipeline(http).gateway
    most, own = gateway.settings.max_media_bytes, 0

    def release() -> None:
        gateway.upload_bytes -= own

    held.callback(release)
    too_large = BodyTooLarge(f"The file has more than {most} bytes (--max-media-bytes).")
    async for piece in pieces_of(http, most + 2 * _MAX_FIELD_BYTES, gateway.settings.read_timeout, too_large):
        if gateway.upload_bytes > own and gateway.upload_bytes + len(piece) > _MAX_UPLOADS_BYTES:
            raise Unavailable("The gateway holds too many uploads already.")
        own += len(piece)
        gateway.upload_bytes += len(piece)
        yield piece


async def _fields(form: FormData) -> dict[str, Any]:
    """OpenAI's clients name a list's entries `name[]`."""
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        if (name := key.removesuffix("[]")) in _LISTS and value:
            fields.setdefault(name, []).append(value)
        elif not isinstance(value, str):
            fields[name], fields["filename"] = await value.read(), value.filename or ""
        elif value:
            fields[name] = value
    return fields
