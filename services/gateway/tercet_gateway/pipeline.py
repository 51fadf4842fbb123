"""The path of every request: check, render, admit, generate. All that can be refused is refused before the last."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from opentelemetry.trace import SpanKind
from starlette.requests import Request

from tercet.model import block_hashes
from tercet.runtime import tracing
from tercet.runtime.errors import InvalidRequest, RequestError, Unavailable
from tercet.v1.model_pb2 import TASK_TOKEN_CLASSIFY, TASK_TOKEN_EMBED
from tercet.v1.worker_pb2 import PoolRequest, PoolResponse, Share
from tercet_gateway.admission.visit import Size, Visit
from tercet_gateway.fields import MAX_SEQUENCES
from tercet_gateway.fleet.model import Model, kind
from tercet_gateway.fleet.occupancy import Fit, Need, scale_of
from tercet_gateway.fleet.placement import Bulk, Placement
from tercet_gateway.fleet.prompt_blocks import PromptBlocks
from tercet_gateway.fleet.worker_stream import Staged, WorkerLost, WorkerStream
from tercet_gateway.gateway import Gateway
from tercet_gateway.generation import Generation
from tercet_gateway.planning import Plan
from tercet_gateway.request import MAX_POOLED_BYTES, Conversation, GenerationRequest, PoolingRequest
from tercet_gateway.telemetry.record import Record

_MAX_STAGED_CHOICES = 1024  # each may copy its embeddings to the engine
_MAX_BULK_BYTES = 2 << 30


class Pipeline:
    """The gateway, as one HTTP request sees it."""

    def __init__(self, gateway: Gateway, visit: Visit) -> None:
        self.gateway, self.visit = gateway, visit
        self.settings, self.fleet = gateway.settings, gateway.fleet
        self.fingerprint: str | None = None  # of the worker that answered `pool`

    @staticmethod
    def of(http: Request) -> "Pipeline":
        pipeline: Pipeline = http.state.pipeline
        return pipeline

    async def plan(self, request: GenerationRequest) -> Plan:
        """All of `generate` that needs no worker."""
        return await self.gateway.planner.plan(request, self.fleet.model(request.fields.model, needs_worker=False))

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        """However the block ends, the request's sequences are aborted and its ticket is settled."""
        model, tenant = self.fleet.model(request.fields.model), self.visit.tenant
        priority = tenant.priority(request.priority)
        with contextlib.ExitStack() as stack:
            record = stack.enter_context(
                self._recorded("chat" if request.chat else "text_completion", model, request.id)
            )
            tensors = request.embeds
            async with self._preparing(request, model, tensors):
                stack.enter_context(self._holding(Bulk(tensors)))
                if staged := await self._stage(model, tensors) if tensors else None:
                    stack.callback(staged.release)
                plan = await self.gateway.planner.plan(request, model, staged.num_rows if staged else ())
            common, bulk = plan.common, Bulk(tensors, plan.encoded.tiles, staged)
            common.priority, common.cache_scope = priority, tenant.cache_scope(request.fields.cache_salt)
            common.share.CopyFrom(self._share())
            common.trace.update(tracing.headers())

            reply_tokens = plan.reply_tokens if request.max_tokens else None
            ticket = await self.visit.admit(model.served_name, Size(plan.num_choices, plan.prompt_tokens, reply_tokens))
            stack.callback(ticket.settle, 0)
            stack.enter_context(self._holding(Bulk(tiles=bulk.tiles)))
            need = self._need(model, priority, plan.num_choices, plan.prompt_tokens, common.sampling.max_tokens)
            if not tensors:  # only a worker can name their blocks
                need.blocks = await _first_prompts_blocks(plan)
            placement = self._placement(model, need, bulk, record)
            record.begin(plan)
            generation = Generation(plan, placement, ticket, record)
            stack.callback(generation.close)
            if bulk.size:  # a worker may refuse it
                await placement.take()
            yield generation

    async def pool(self, request: PoolingRequest) -> list[NDArray[np.float32]]:
        """For each input, one vector or one for each token."""
        model, tenant = request.model, self.visit.tenant
        card, tokens = model.description.model, sum(len(given.token_ids) for given in request.inputs)
        size = request.dimensions or card.pooling.output_size
        per_token = card.task in (TASK_TOKEN_EMBED, TASK_TOKEN_CLASSIFY)
        if (values := size * (tokens if per_token else len(request.inputs))) > MAX_POOLED_BYTES // 4:
            raise InvalidRequest(f"The outputs would hold {values} numbers; the most is {MAX_POOLED_BYTES // 4}.")
        call = PoolRequest(
            inputs=request.inputs,
            dimensions=request.dimensions,
            use_activation=request.use_activation,
            priority=tenant.priority(request.priority),
            cache_scope=tenant.cache_scope(request.cache_salt),
            share=self._share(),
        )
        with self._recorded("embeddings", model, request.id) as record:
            ticket = await self.visit.admit(model.served_name, Size(len(request.inputs), tokens, 0))
            record.admit(len(request.inputs))
            # A call takes one seat, since the worker feeds its inputs to the engine a few at a time.
            need = replace(self._need(model, call.priority, len(request.inputs), tokens, 0), sequences=1)
            placement = self._placement(model, need, Bulk(), record)

            async def ask(worker: WorkerStream) -> PoolResponse:
                self.fingerprint = model.fingerprint(worker.info)
                return await worker.pool(call)

            try:
                response = await placement.call(ask)
            finally:
                ticket.settle(tokens if record.seated_at else 0)
            record.pooled(len(request.inputs), tokens, response.queued_s)
        vectors = [np.frombuffer(output, "<f4") for output in response.outputs]
        return (
            [vector.reshape(len(given.token_ids), -1) for vector, given in zip(vectors, request.inputs, strict=True)]
            if per_token
            else vectors
        )

    @contextlib.asynccontextmanager
    async def _preparing(self, request: GenerationRequest, model: Model, tensors: list[bytes]) -> AsyncIterator[None]:
        """Refuses a request that the queue has no room for, before work is spent on it. One with images or embeddings
        holds its place meanwhile, so that no more of them are decoded at once than could be admitted."""
        choices = len(request.prompts) * request.fields.n
        if tensors and request.prompt_logprobs:
            raise InvalidRequest("prompt_embeds have no tokens for prompt_logprobs to score.")
        if tensors and choices > _MAX_STAGED_CHOICES:
            raise InvalidRequest(f"With prompt_embeds, n times the number of prompts is at most {_MAX_STAGED_CHOICES}.")
        sequences = choices if choices <= MAX_SEQUENCES else 1  # the planner refuses those, and for good
        with contextlib.ExitStack() as stack:
            if tensors or _has_images(request):
                stack.callback((await self.visit.hold(model.served_name, sequences)).settle, 0)
            else:
                await self.visit.screen(model.served_name, sequences)
            yield

    async def _stage(self, model: Model, tensors: list[bytes]) -> Staged:
        """Only a worker can tell how many tokens prompt embeddings make."""
        able = self.fleet.able(_fit(model))
        for worker in sorted(able, key=lambda worker: (worker.quiet, worker.fullness))[
            : self.settings.max_failovers + 1
        ]:
            with contextlib.suppress(WorkerLost):
                return await worker.stage(tensors)
        raise Unavailable(f"{model.name} has no worker ready.")

    def _share(self) -> Share:
        return Share(tenant=self.visit.tenant.name, weight=self.visit.tenant.terms.weight)

    def _need(self, model: Model, priority: int, sequences: int, prompt_tokens: int, max_tokens: int) -> Need:
        tenant = self.visit.tenant
        size = sequences, prompt_tokens, max_tokens
        return Need(_fit(model), tenant.name, tenant.terms.weight, priority, *size, scale=scale_of(sequences))

    def _placement(self, model: Model, need: Need, bulk: Bulk, record: Record) -> Placement:
        return Placement(partial(self.fleet.place, model), need, bulk, self.settings.max_failovers, record.seat)

    @contextlib.contextmanager
    def _recorded(self, operation: str, model: Model, reply_id: str) -> Iterator[Record]:
        self.gateway.in_progress += 1
        try:
            with tracing.span(f"{operation} {model.name}", SpanKind.INTERNAL) as span:
                logged = self.settings.enable_log_requests
                record = Record(self.gateway.metrics, span, self.visit, operation, model, reply_id, logged=logged)
                try:
                    yield record
                except Exception as error:
                    record.end(error if isinstance(error, RequestError) else RequestError.unexpected())
                    raise
                finally:
                    record.end()
        finally:
            self.gateway.in_progress -= 1

    @contextlib.contextmanager
    def _holding(self, bulk: Bulk) -> Iterator[None]:
        """Few tokens can stand for many bytes, so the limit on queued tokens does not bound these."""
        size = bulk.size
        if size and self.gateway.bulk_bytes + size > _MAX_BULK_BYTES:
            raise Unavailable("The gateway holds too many images and prompt embeddings already.")
        self.gateway.bulk_bytes += size
        try:
            yield
        finally:
            self.gateway.bulk_bytes -= size


def _fit(model: Model) -> Fit:
    return Fit(model.base_name, kind(model.description.model), model.context_len, model.adapter)


def _has_images(request: GenerationRequest) -> bool:
    conversations = (source for source in (request.opening, *request.prompts) if isinstance(source, Conversation))
    contents = (message.get("content") for conversation in conversations for message in conversation.messages)
    return any(part["type"] == "image_url" for content in contents if isinstance(content, list) for part in content)


async def _first_prompts_blocks(plan: Plan) -> PromptBlocks:
    tiles = plan.encoded.tiles
    digests = await asyncio.to_thread(lambda: dict(enumerate(map(block_hashes.tile_digest, tiles)))) if tiles else {}
    return PromptBlocks(plan.prompts[0].token_ids, plan.common.cache_scope, plan.model.adapter, digests)
