"""Scores pairs of a query and a document: by a cross-encoder, by the similarity of two vectors, or by MaxSim."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import orjson

from tercet.runtime.errors import InvalidRequest, Unsupported
from tercet.v1 import pooling_pb2 as pb
from tercet.v1.model_pb2 import TASK_CLASSIFY, TASK_EMBED, TASK_TOKEN_EMBED, ModelCard
from tercet_gateway.api.pooling.bodies import Pairs, ScoringFields
from tercet_gateway.api.pooling.job import Job, Output, count_tokens
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.model import Model

_TASKS = (TASK_CLASSIFY, TASK_EMBED, TASK_TOKEN_EMBED)


class Scored(NamedTuple):
    scores: list[float]
    prompt_tokens: int  # a text counts in each of its pairs, though it may be computed once


def _can_score(card: ModelCard) -> bool:
    return card.task in _TASKS and (card.task != TASK_CLASSIFY or card.pooling.output_size == 1)


def scoring_model(fleet: Fleet, requested: str | None) -> Model:
    """With none requested, the first cross-encoder, or else the first embedder."""
    able = {name: card for name, card in fleet.cards().items() if _can_score(card)}
    model = fleet.model(requested or min(able, key=lambda name: able[name].task != TASK_CLASSIFY, default=None), _TASKS)
    if not _can_score(card := model.description.model):
        raise Unsupported(f"{model.name} has {card.pooling.output_size} classes, and scoring needs exactly one.")
    return model


async def score(job: Job, fields: ScoringFields, pairs: Pairs) -> Scored:
    fitting, dimensions = job.fitting(), job.dimensions(fields.dimensions)
    if not pairs.texts:
        return Scored([], 0)
    scoring, sides = pb.Scoring(variables_json=orjson.dumps(fields.variables())), []
    for texts, field, input_type, limit in (
        ([query for query, _ in pairs.texts], pairs.query_field, "query", "max_tokens_per_query"),
        ([document for _, document in pairs.texts], pairs.document_field, "document", "max_tokens_per_doc"),
    ):
        if (max_tokens := getattr(fields, limit)) > fitting.context_len and not fitting.keep_start:
            message = f"With truncation on the left, {limit} is at most the context of {fitting.context_len} tokens."
            raise InvalidRequest(message, param=limit)
        places: dict[str, int] = {}  # of each distinct text
        for index, text in enumerate(texts):
            if text not in places:
                places[text] = len(scoring.passages)
                scoring.passages.add(text=text, max_tokens=max_tokens, input_type=input_type, name=f"{field} {index}")
        sides.append([places[text] for text in texts])
    placed = list(zip(*sides, strict=True))
    if is_cross_encoder := job.card.task == TASK_CLASSIFY:
        scoring.pairs.extend(pb.Pair(query=query, document=document) for query, document in placed)
    inputs = await job.prepare(pb.PrepareRequest(fitting=fitting, scoring=scoring))
    outputs = await job.pool(inputs, fields.use_activation, dimensions)
    if is_cross_encoder:
        return Scored([float(output[0]) for output in outputs], count_tokens(inputs))
    compare = _SIMILARITIES.get(job.card.pooling.similarity, _cosine) if job.card.task == TASK_EMBED else _max_sim
    scores = await asyncio.to_thread(lambda: [compare(outputs[query], outputs[document]) for query, document in placed])
    return Scored(scores, count_tokens([inputs[index] for pair in placed for index in pair]))


def _cosine(query: Output, document: Output) -> float:
    a, b = query.astype(np.float64), document.astype(np.float64)
    return float(a @ b / lengths) if (lengths := np.linalg.norm(a) * np.linalg.norm(b)) else 0.0


_SIMILARITIES: dict[str, Callable[[Output, Output], float]] = {
    "dot": lambda query, document: float(query.astype(np.float64) @ document),
    "euclidean": lambda query, document: -float(np.linalg.norm(query.astype(np.float64) - document)),
    "manhattan": lambda query, document: -float(np.abs(query.astype(np.float64) - document).sum()),
}
"""Besides the cosine. Distances are negated, so that the best score is the highest."""


def _max_sim(query: Output, document: Output, rows: int = 256) -> float:
    """A few of the query's tokens at a time, which bounds the table of products."""
    blocks = (query[start : start + rows] @ document.T for start in range(0, len(query), rows))
    return sum(float(block.max(axis=1).sum(dtype=np.float64)) for block in blocks)
