"""`GET /v1/usage` and `GET /v1/keys`, and the refusal for a spent budget."""

import asyncio
import contextlib
import csv
import io
import re
from collections.abc import Iterable
from datetime import date
from typing import Annotated, Literal

import fastapi
from fastapi import APIRouter, FastAPI, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from starlette.exceptions import HTTPException

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.admission.budgets import BudgetSpent
from tercet_gateway.admission.tenants import Tenant
from tercet_gateway.usage.records import Counts, Query, Row, today
from tercet_gateway.web.auth import get_pipeline, require_admin
from tercet_gateway.web.errors import error_response
from tercet_gateway.web.responses import json_response

router = APIRouter()

MAX_DAYS, MAX_ROWS = 366, 100_000
_COLUMNS = (*Row._fields, *Counts._fields)
_FORBIDDEN = {"$ref": "#/components/responses/403"}
_PRIVATE = {"Cache-Control": "no-store"}
_READ_AS_TEXT = re.compile(
    r"(?!(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d)[a-z_]", re.I
)
"""A spreadsheet takes anything else for a formula, a number, a date or a truth value, or may."""


def _parse_day(text: object) -> date:
    """pydantic would take a Unix time too."""
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d", str(text)):
            return date.fromisoformat(str(text))
    raise ValueError("it must be a day such as 2026-01-31")


_Day = Annotated[date, BeforeValidator(_parse_day)]
_Name = Annotated[str, Field(max_length=1024)]


class UsageFilters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt filter would give a bill for more than was asked

    start: _Day | None = None
    end: _Day | None = None
    tenant: _Name | None = None
    key: _Name | None = None
    model: _Name | None = None
    format: Literal["json", "csv"] = "json"


def install(app: FastAPI) -> None:
    @app.exception_handler(BudgetSpent)
    async def spent(request: Request, error: BudgetSpent) -> Response:
        response = error_response(request, error)
        response.headers["X-Should-Retry"] = "false"  # OpenAI's and Anthropic's clients would retry any other 429
        return response


@router.get("/v1/usage", responses={200: {"content": {"text/csv": {}}}, 403: _FORBIDDEN})
async def report_usage(http: Request, filters: Annotated[UsageFilters, fastapi.Query()]) -> Response:
    """A row for each day, tenant, key and model. Only an admin sees other tenants'."""
    pipeline = get_pipeline(http)
    caller = pipeline.admission.tenant
    query = _query(filters, caller)
    found = await pipeline.gateway.admission.ledger.read(query, MAX_ROWS)
    if len(found) > MAX_ROWS:
        raise InvalidRequest(f"The report would have more than {MAX_ROWS} rows; ask for fewer days, or one tenant.")

    def respond() -> Response:
        rows = sorted((row, counts) for row, counts in found.items() if _may_see(caller, row.tenant, row.key))
        if filters.format == "csv":
            name = {"Content-Disposition": f'attachment; filename="usage-{query.first_day}-{query.last_day}.csv"'}
            return Response(_as_csv(rows), headers=_PRIVATE | name, media_type="text/csv")
        total = Counts(*map(sum, zip(*(counts for _, counts in rows), strict=True)))
        data = [row._asdict() | counts._asdict() for row, counts in rows]
        body = {"object": "list", "start": query.first_day, "end": query.last_day, "total": total._asdict()}
        return json_response(body | {"data": data}, headers=_PRIVATE)

    return await asyncio.to_thread(respond)


@router.get("/v1/keys", responses={403: _FORBIDDEN})
async def list_keys(http: Request) -> Response:
    """The names of the keys, with their expiry and last use in Unix seconds. Only for admins."""
    admission, caller = require_admin(http, "list the keys").admission, get_pipeline(http).admission.tenant
    last_uses = await admission.ledger.last_uses()
    keys = await asyncio.to_thread(admission.tenants.listed_keys)  # a name that the file does not give is slow to make
    data = [
        {
            "tenant": key.tenant,
            "name": key.name,
            "expires_at": int(key.expires.timestamp()) if key.expires else None,
            "last_used_at": last_uses.get((key.tenant, key.name)),
        }
        for key in sorted(keys, key=lambda key: (key.tenant, key.name))
        if _may_see(caller, key.tenant, key.name)
    ]
    return json_response({"object": "list", "data": data}, headers=_PRIVATE)


def _query(filters: UsageFilters, caller: Tenant) -> Query:
    end = filters.end or date.fromisoformat(today())
    start = filters.start or end.replace(day=1)
    if not 0 <= (end - start).days < MAX_DAYS:
        raise InvalidRequest(f"From start ({start}) to end ({end}) must be 1 to {MAX_DAYS} days.", param="start")
    if not caller.config.admin and filters.tenant not in (None, caller.name):
        raise HTTPException(403, "Only a key whose tenant has `admin: true` may see another tenant's usage.")
    tenant = filters.tenant if caller.config.admin else caller.name
    return Query(start.isoformat(), end.isoformat(), tenant, filters.key, filters.model)


def _may_see(caller: Tenant, tenant: str, key: str) -> bool:
    """The keys of --api-key share a tenant, but their holders may be strangers."""
    return not caller.key_id or tenant != caller.name or key == caller.key_name


def _as_csv(rows: Iterable[tuple[Row, Counts]]) -> bytes:

    text = io.StringIO()
    csv.writer(text).writerow(_COLUMNS)
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows((row.day, *map(_as_text, row[1:]), *counts) for row, counts in rows)
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel reads it in the system's code page


def _as_text(name: str) -> str:
    """Where the spreadsheet splits at semicolons or tabs, a cell may begin within the name."""
    name = re.sub(r"(?<=[;\t\r\n])(?=\s*[=+\-@])", "'", name)
    return name if not name or _READ_AS_TEXT.match(name) else f"'{name}"
