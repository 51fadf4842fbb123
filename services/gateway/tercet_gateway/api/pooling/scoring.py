"""Scores pairs of a query and a document: by a cross-encoder, by the similarity of two vectors, or by MaxSim."""

import asyncio
from collections.abc import Callable

import numpy as np
import orjson

from tercet.runtime.errors import InvalidRequest, Unsupported
from tercet.v1 import pooling_pb2 as pb
from tercet.v1.model_pb2 import TASK_CLASSIFY, TASK_EMBED, TASK_TOKEN_EMBED, ModelCard
from tercet_gateway.api.pooling.job import PoolingJob, count_tokens
from tercet_gateway.api.pooling.request import Pairs, RerankRequest, ScoreRequest
from tercet_gateway.catalog.catalog import Catalog
from tercet_gateway.fleet.model import Model
from tercet_gateway.serving.pipeline import PoolOutput

_TASKS = (TASK_CLASSIFY, TASK_EMBED, TASK_TOKEN_EMBED)


def _can_score(card: ModelCard) -> bool:
    return card.task in _TASKS and (card.task != TASK_CLASSIFY or card.pooling.output_size == 1)


def scoring_model(catalog: Catalog, requested: str | None) -> Model:
    """With none requested, the first cross-encoder, or else the first embedder."""
    scorers = {name: card for name, card in catalog.cards().items() if _can_score(card)}
    model = catalog.model(
        requested or min(scorers, key=lambda name: scorers[name].task != TASK_CLASSIFY, default=None), _TASKS
    )
    if not _can_score(card := model.description.model):
        raise Unsupported(f"{model.name} has {card.pooling.output_size} classes, and scoring needs exactly one.")
    return model


async def score(job: PoolingJob, body: ScoreRequest | RerankRequest, pairs: Pairs) -> tuple[list[float], int]:
    """The scores, and the prompt tokens. A text counts in each of its pairs, though it may be computed once."""
    fitting, dimensions = job.fitting(), job.dimensions(body.dimensions)
    if not pairs.texts:
        return [], 0
    if "chat_template" in body.chat_template_kwargs:
        message = "chat_template_kwargs cannot set chat_template; a scoring template comes from --chat-template."
        raise InvalidRequest(message, param="chat_template_kwargs")
    scoring, sides = pb.Scoring(variables_json=orjson.dumps(body.variables())), []
    for texts, field, input_type, limit in (
        ([query for query, _ in pairs.texts], pairs.query_field, "query", "max_tokens_per_query"),
        ([document for _, document in pairs.texts], pairs.document_field, "document", "max_tokens_per_doc"),
    ):
        if (max_tokens := getattr(body, limit)) > fitting.context_len and not fitting.keep_start:
            message = f"With truncation on the left, {limit} is at most the context of {fitting.context_len} tokens."
            raise InvalidRequest(message, param=limit)
        indices: dict[str, int] = {}  # of each distinct text
        for index, text in enumerate(texts):
            if text not in indices:
                indices[text] = len(scoring.passages)
                scoring.passages.add(text=text, max_tokens=max_tokens, input_type=input_type, name=f"{field} {index}")
        sides.append([indices[text] for text in texts])
    index_pairs = list(zip(*sides, strict=True))
    if is_cross_encoder := job.card.task == TASK_CLASSIFY:
        scoring.pairs.extend(pb.Pair(query=query, document=document) for query, document in index_pairs)
    inputs = await job.prepare(pb.PrepareRequest(fitting=fitting, scoring=scoring))
    outputs = await job.pool(inputs, body.use_activation, dimensions)
    if is_cross_encoder:
        return [float(output[0]) for output in outputs], count_tokens(inputs)
    compare = _SIMILARITIES.get(job.card.pooling.similarity, _cosine) if job.card.task == TASK_EMBED else _max_sim
    scores = await asyncio.to_thread(
        lambda: [compare(outputs[query], outputs[document]) for query, document in index_pairs]
    )
    return scores, count_tokens([inputs[index] for pair in index_pairs for index in pair])


def _cosine(query: PoolOutput, document: PoolOutput) -> float:
    a, b = query.astype(np.float64), document.astype(np.float64)
    return float(a @ b / lengths) if (lengths := np.linalg.norm(a) * np.linalg.norm(b)) else 0.0


_SIMILARITIES: dict[str, Callable[[PoolOutput, PoolOutput], float]] = {
    "dot": lambda query, document: float(query.astype(np.float64) @ document),
    "euclidean": lambda query, document: -float(np.linalg.norm(query.astype(np.float64) - document)),
    "manhattan": lambda query, document: -float(np.abs(query.astype(np.float64) - document).sum()),
}
"""Besides the cosine. Distances are negated, so that the best score is the highest."""


def _max_sim(query: PoolOutput, document: PoolOutput, rows: int = 256) -> float:
    """A few of the query's tokens at a time, which bounds the table of products."""
    blocks = (query[start : start + rows] @ document.T for start in range(0, len(query), rows))
    return sum(float(block.max(axis=1).sum(dtype=np.float64)) for block in blocks)
