"""`POST /v1/systemone` and `POST /v1/decisions`"""

import string
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from tercet_gateway.api.decisions.answers import decide
from tercet_gateway.api.decisions.openai import DecisionsRequest
from tercet_gateway.api.decisions.systemone import SystemOneRequest
from tercet_gateway.serving.offload import offload
from tercet_gateway.web import headers
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import json_response

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/systemone")
async def system_one(body: SystemOneRequest, http: Request) -> Response:
    decision = await offload(body.to_request, headers.overrides(http))
    reply = body.reply(decision, await decide(get_pipeline(http), decision))
    # The caller may have chosen the id, and only visible ASCII is safe in a header.
    return json_response(reply, headers={"x-typesafe-request-id": quote(decision.id, safe=string.punctuation)})


@router.post("/v1/decisions")
async def create_decision(body: DecisionsRequest, http: Request) -> Response:
    decision = await offload(body.to_request, headers.overrides(http))
    return json_response(body.reply(await decide(get_pipeline(http), decision)))
