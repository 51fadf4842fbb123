"""`/v1/embeddings`, `/pooling`, `/classify`, `/score`, `/rerank` and their aliases"""

import orjson
from fastapi import APIRouter, Request, Response

from tercet.runtime.errors import InvalidRequest, Unsupported, quoted
from tercet.v1.model_pb2 import TASK_CLASSIFY, TASK_EMBED, TASK_TOKEN_CLASSIFY, TASK_TOKEN_EMBED
from tercet_gateway.api.pooling import encodings, plugin, scoring
from tercet_gateway.api.pooling.bodies import (
    EmbeddingsBody,
    InputFields,
    PoolingBody,
    RerankBody,
    ScoreBody,
    VectorFields,
)
from tercet_gateway.api.pooling.job import Job, count_tokens
from tercet_gateway.pipeline import Pipeline
from tercet_gateway.web.body import JsonRoute
from tercet_gateway.web.errors import json_response

router = APIRouter(route_class=JsonRoute)

_TASK_NAMES = {
    TASK_EMBED: "embed",
    TASK_CLASSIFY: "classify",
    TASK_TOKEN_EMBED: "token_embed",
    TASK_TOKEN_CLASSIFY: "token_classify",
}


async def _vectors(job: Job, body: VectorFields, *, kind: str, key: str, check_ids: bool = False) -> Response:
    dimensions = job.dimensions(body.dimensions)
    inputs = await job.prepare_inputs(body, check_ids=check_ids)
    tokens = count_tokens(inputs)
    header = encodings.metadata_header(job.envelope(tokens), [job.shape(given, dimensions) for given in inputs], body)
    outputs = await job.pool(inputs, body.use_activation, dimensions)
    return encodings.vectors_response(job.envelope(tokens), outputs, body, header, kind=kind, key=key)


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsBody, http: Request) -> Response:
    job = Job(http, "embd-", body, Pipeline.of(http).fleet.model(body.model, (TASK_EMBED, TASK_TOKEN_EMBED)))
    return await _vectors(job, body, kind="embedding", key="embedding", check_ids=True)


@router.post("/v2/embed", include_in_schema=False)
async def cohere_embed() -> Response:
    raise Unsupported("/v2/embed is not supported by this server; use /v1/embeddings.")


@router.post("/pooling")
async def pooling(body: PoolingBody, http: Request) -> Response:
    fleet = Pipeline.of(http).fleet
    preferred = next(
        (name for name, card in fleet.cards().items() if _TASK_NAMES.get(card.task, "") == body.task), None
    )
    job = Job(http, "pooling-", body, fleet.model(body.model or preferred, _TASK_NAMES))
    own = _TASK_NAMES[job.card.task]
    if body.task is not None and body.task not in (own, "plugin"):
        fault = "is retired" if body.task in ("score", "encode") else "is not served"
        raise InvalidRequest(f"task {quoted(body.task)} {fault}; the task of {job.model.name} is {own}.", param="task")
    if body.data is None and body.task != "plugin":
        return await _vectors(job, body, kind="pooling", key="data")
    data = orjson.Fragment(await plugin.process(job, body))
    head = {"request_id": job.id, "created_at": job.created, "system_fingerprint": job.pipeline.fingerprint}
    return json_response(head | {"data": data})


@router.post("/classify")
async def classify(body: InputFields, http: Request) -> Response:
    job = Job(http, "classify-", body, Pipeline.of(http).fleet.model(body.model, (TASK_CLASSIFY,)))
    dimensions, inputs = job.dimensions(body.dimensions), await job.prepare_inputs(body)
    outputs = await job.pool(inputs, body.use_activation, dimensions)
    return encodings.classes_response(job.envelope(count_tokens(inputs)), outputs, job.card.pooling.labels)


@router.post("/score")
@router.post("/v1/score")
async def score(body: ScoreBody, http: Request) -> Response:
    job = Job(http, "score-", body, scoring.scoring_model(Pipeline.of(http).fleet, body.model))
    scores, tokens = await scoring.score(job, body, body.pairs())
    items = [{"index": index, "object": "score", "score": value} for index, value in enumerate(scores)]
    return json_response(job.envelope(tokens) | {"data": items})


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankBody, http: Request) -> Response:
    job = Job(http, "score-", body, scoring.scoring_model(Pipeline.of(http).fleet, body.model))
    scores, tokens = await scoring.score(job, body, pairs := body.pairs())
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": pairs.texts[index][1]}} if body.return_documents else {})
        for index in ranked
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    head = {"id": job.id, "model": job.model.name, "system_fingerprint": job.pipeline.fingerprint}
    return json_response(head | {"usage": usage, "results": results})
