"""The bodies of `POST /v1/files` and `POST /v1/batches`."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tercet.runtime.batch_lines import ROUTES
from tercet.runtime.errors import InvalidRequest, quoted
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.schema import RequestModel

_Seconds = Annotated[int, Field(ge=1)]


class FileRequest(BaseModel):
    file: Annotated[bytes, Field(strict=True, repr=False)]
    filename: str = ""
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field(default="created_at", alias="expires_after[anchor]")
    seconds: _Seconds | None = Field(default=None, alias="expires_after[seconds]")


class _Expiry(RequestModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: _Seconds


class BatchRequest(RequestModel):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: fields.Metadata | None = None
    output_expires_after: _Expiry | None = None

    def model_post_init(self, _: object) -> None:
        if self.endpoint not in ROUTES:
            raise InvalidRequest(f"endpoint {quoted(self.endpoint)} is none of {', '.join(ROUTES)}.", param="endpoint")
