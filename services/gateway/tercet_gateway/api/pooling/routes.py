"""`/v1/embeddings`, `/pooling`, `/classify`, `/score`, `/rerank` and their aliases"""

from collections.abc import Iterable

import orjson
from fastapi import APIRouter, Request, Response

from tercet.runtime.errors import InvalidRequest, Unsupported, quoted
from tercet.v1.model_pb2 import TASK_CLASSIFY, TASK_EMBED, TASK_TOKEN_CLASSIFY, TASK_TOKEN_EMBED
from tercet_gateway.api.pooling import encodings, plugin, request, scoring
from tercet_gateway.api.pooling.job import PoolingJob, count_tokens
from tercet_gateway.fleet.model import Model, task_name
from tercet_gateway.serving.pipeline import PoolOutput
from tercet_gateway.web import headers
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.json_route import JsonRoute
from tercet_gateway.web.responses import json_response, large_response

router = APIRouter(route_class=JsonRoute)

_TASK_NAMES = {task: task_name(task) for task in (TASK_EMBED, TASK_CLASSIFY, TASK_TOKEN_EMBED, TASK_TOKEN_CLASSIFY)}
_FEW_VALUES = 64 << 10  # more are written off the event loop


def _job(http: Request, prefix: str, body: request.PoolingParams, model: Model) -> PoolingJob:
    return PoolingJob(get_pipeline(http), headers.overrides(http), prefix, body, model)


def _response(pieces: Iterable[bytes], outputs: list[PoolOutput], media_type: str, extra: dict[str, str]) -> Response:
    if sum(output.size for output in outputs) <= _FEW_VALUES:
        return Response(b"".join(pieces), headers=extra, media_type=media_type)
    return large_response(pieces, media_type, extra)


async def _vectors(
    job: PoolingJob, body: request.VectorRequest, *, kind: str, key: str, check_ids: bool = False
) -> Response:
    dimensions = job.dimensions(body.dimensions)
    inputs = await job.prepare_inputs(body, check_ids=check_ids)
    tokens, extra = count_tokens(inputs), {}
    if body.encoding_format == "bytes":
        shapes = [job.model.output_shape(len(one.token_ids), dimensions) for one in inputs]
        extra["metadata"] = encodings.metadata(job.envelope(tokens), shapes, body)
    outputs = await job.pool(inputs, body.use_activation, dimensions)
    envelope = job.envelope(tokens)
    if body.encoding_format in ("float", "base64"):
        return _response(encodings.vectors_json(envelope, outputs, body, kind, key), outputs, "application/json", {})
    extra["x-system-fingerprint"] = envelope["system_fingerprint"]
    pieces = (piece for output in outputs for piece in encodings.vector_bytes(output, body))
    return _response(pieces, outputs, "application/octet-stream", extra)


@router.post("/v1/embeddings")
async def embeddings(body: request.EmbeddingRequest, http: Request) -> Response:
    job = _job(http, "embd-", body, get_pipeline(http).catalog.model(body.model, (TASK_EMBED, TASK_TOKEN_EMBED)))
    return await _vectors(job, body, kind="embedding", key="embedding", check_ids=True)


@router.post("/v2/embed", include_in_schema=False)
async def cohere_embed() -> Response:
    raise Unsupported("/v2/embed is not supported by this server; use /v1/embeddings.")


@router.post("/pooling")
async def pooling(body: request.PoolingRequest, http: Request) -> Response:
    catalog = get_pipeline(http).catalog
    preferred = next(
        (name for name, card in catalog.cards().items() if _TASK_NAMES.get(card.task, "") == body.task), None
    )
    job = _job(http, "pooling-", body, catalog.model(body.model or preferred, _TASK_NAMES))
    own = _TASK_NAMES[job.card.task]
    if body.task is not None and body.task not in (own, "plugin"):
        problem = "is retired" if body.task in ("score", "encode") else "is not served"
        raise InvalidRequest(
            f"task {quoted(body.task)} {problem}; the task of {job.model.name} is {own}.", param="task"
        )
    if body.data is None and body.task != "plugin":
        return await _vectors(job, body, kind="pooling", key="data")
    data = orjson.Fragment(await plugin.process(job, body))
    head = {"request_id": job.id, "created_at": job.created, "system_fingerprint": job.fingerprint}
    return json_response(head | {"data": data})


@router.post("/classify")
async def classify(body: request.ClassifyRequest, http: Request) -> Response:
    job = _job(http, "classify-", body, get_pipeline(http).catalog.model(body.model, (TASK_CLASSIFY,)))
    dimensions, inputs = job.dimensions(body.dimensions), await job.prepare_inputs(body)
    outputs = await job.pool(inputs, body.use_activation, dimensions)
    pieces = encodings.classes_json(job.envelope(count_tokens(inputs)), outputs, job.card.pooling.labels)
    return _response(pieces, outputs, "application/json", {})


@router.post("/score")
@router.post("/v1/score")
async def score(body: request.ScoreRequest, http: Request) -> Response:
    job = _job(http, "score-", body, scoring.scoring_model(get_pipeline(http).catalog, body.model))
    scores, tokens = await scoring.score(job, body, body.pairs())
    items = [{"index": index, "object": "score", "score": value} for index, value in enumerate(scores)]
    return json_response(job.envelope(tokens) | {"data": items})


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: request.RerankRequest, http: Request) -> Response:
    job = _job(http, "score-", body, scoring.scoring_model(get_pipeline(http).catalog, body.model))
    scores, tokens = await scoring.score(job, body, pairs := body.pairs())
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": pairs.texts[index][1]}} if body.return_documents else {})
        for index in ranked
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    head = {"id": job.id, "model": job.model.name, "system_fingerprint": job.fingerprint}
    return json_response(head | {"usage": usage, "results": results})
