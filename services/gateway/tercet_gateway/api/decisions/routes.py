"""`POST /v1/systemone` and `POST /v1/decisions`"""

from fastapi import APIRouter, Request, Response

from tercet_gateway.api.decisions.openai import DecisionsRequest
from tercet_gateway.api.decisions.reading import read
from tercet_gateway.api.decisions.systemone import SystemOneRequest
from tercet_gateway.offload import offload
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.web.body import JsonRoute

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/systemone")
async def system_one(body: SystemOneRequest, http: Request) -> Response:
    inquiry = await offload(body.translate, http)
    return body.reply(inquiry, await read(Pipeline.of(http), inquiry))


@router.post("/v1/decisions")
async def create_decision(body: DecisionsRequest, http: Request) -> Response:
    inquiry = await offload(body.translate, http)
    return body.reply(await read(Pipeline.of(http), inquiry))
