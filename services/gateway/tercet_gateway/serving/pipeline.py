"""The path of every request: plan, admit, generate. Whatever can be refused is refused before the first token."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from opentelemetry.trace import SpanKind

from tercet.model.media_items import MediaRows
from tercet.runtime import tracing
from tercet.runtime.errors import InvalidRequest, RequestError, Unavailable
from tercet.v1.journal_pb2 import StoredPlan
from tercet.v1.worker_pb2 import PoolRequest
from tercet_gateway.admission.controller import RequestAdmission, RequestSize
from tercet_gateway.catalog.catalog import Catalog, VersionHints
from tercet_gateway.fleet.model import Model
from tercet_gateway.fleet.placement import MultimodalPayload, Placement
from tercet_gateway.fleet.routing import PromptBlocks
from tercet_gateway.fleet.worker_state import RoutingRequest, size_class_of
from tercet_gateway.fleet.worker_stream import StagedPayload, WorkerLost
from tercet_gateway.protocol.fields import MAX_SEQUENCES
from tercet_gateway.protocol.messages import MEDIA_KINDS
from tercet_gateway.protocol.request import Conversation, GenerationRequest
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.planning import Plan, Planner
from tercet_gateway.serving.version_choice import VersionChoice
from tercet_gateway.telemetry.stats import RequestStats

_MAX_STAGED_CHOICES = 1024  # each may copy its embeddings to the engine
_MAX_PAYLOAD_BYTES = 2 << 30
_MAX_POOLED_VALUES = 32 << 20  # in one request's outputs

_Generation = TypeVar("_Generation", bound=Generation)
PoolOutput = NDArray[np.float32]


class PlannedRequest(NamedTuple):
    plan: Plan
    payload: MultimodalPayload
    stats: RequestStats


class Pipeline(contextlib.ExitStack):
    """Serves one request, within a `with` block. However the block ends, the request's sequences are aborted and all
    that it holds is released."""

    def __init__(self, gateway: Gateway, admission: RequestAdmission, hints: VersionHints | None = None) -> None:
        super().__init__()
        self.gateway, self.admission = gateway, admission
        self.settings, self.fleet = gateway.settings, gateway.fleet
        self.catalog = Catalog(gateway.fleet, admission.tenant.config.models, hints)
        self.planner = Planner(gateway.fleet, self.catalog, gateway.settings, gateway.seeds)
        self.version = VersionChoice(self.catalog, gateway.affinity, admission.tenant.owner)

    def __enter__(self) -> Self:
        self.gateway.catalogs[self] = self.catalog
        self.callback(self.gateway.catalogs.pop, self)
        return self

    def fork(self, admission: RequestAdmission) -> "Pipeline":
        """For a part of this request that ends at another time. It has the same version of the model."""
        part = Pipeline(self.gateway, admission)
        part.catalog, part.planner, part.version = self.catalog, self.planner, self.version
        return part

    async def plan(self, request: GenerationRequest) -> PlannedRequest:
        """Finds the model, renders the prompts and applies every check."""
        await self.version.for_request(request)
        model = self.catalog.model(request.params.model, (request.task,))
        tenant, tensors = self.admission.tenant, request.embeds
        priority = tenant.priority(request.priority)
        with contextlib.ExitStack() as stack:
            operation = "chat" if request.chat else "transcription" if request.media else "text_completion"
            stats = stack.enter_context(self._tracked(operation, model, request.id))
            async with self._prechecked(request, model, tensors):
                stack.enter_context(self._holding(MultimodalPayload(tensors)))
                if staged := await self._stage(model, tensors) if tensors else None:
                    stack.callback(staged.release)
                plan = await self.planner.plan(request, model, staged.num_rows if staged else ())
            self.enter_context(stack.pop_all())
        plan.common.priority, plan.common.cache_scope = priority, tenant.cache_scope(request.params.cache_salt)
        plan.common.share.tenant, plan.common.share.weight = tenant.name, tenant.config.weight
        plan.common.trace.update(tracing.headers())
        return PlannedRequest(plan, MultimodalPayload(tensors, plan.encoded.media, staged), stats)

    async def restore(self, request: GenerationRequest, stored: StoredPlan) -> PlannedRequest:
        plan = await self.planner.restore(request, stored)
        stats = self.enter_context(self._tracked("chat", plan.model, request.id))
        return PlannedRequest(plan, MultimodalPayload(media=plan.encoded.media), stats)

    async def generate(self, planned: PlannedRequest) -> Generation:
        return await self.generate_as(Generation, planned)

    async def generate_as(self, kind: type[_Generation], planned: PlannedRequest) -> _Generation:
        """Admits the request. Its sequences start on a worker once its deltas are asked for."""
        plan, payload, stats = planned
        model, common = plan.model, plan.common
        size = RequestSize(plan.num_choices, plan.prompt_tokens, plan.reply_tokens if plan.request.max_tokens else None)
        permit = await self.admission.admit(model.served_name, size)
        self.callback(permit.release, 0)
        self.enter_context(self._holding(MultimodalPayload(media=payload.media)))
        placement = self._placement(model, common.priority, size, payload, stats)
        placement.routing.max_tokens = common.sampling.max_tokens
        if not common.sampling.HasField("prompt_logprobs"):  # which need every token computed where they are reported
            placement.routing.remote_tokens = max(len(prompt.token_ids) for prompt in plan.prompts)
        if not payload.tensors:  # only a worker can name their blocks
            placement.routing.blocks = _first_prompts_blocks(plan)
        stats.begin(plan.prompts, plan.n, common.sampling, plan.seeds[0])
        generation = kind(plan, placement, permit, stats, self.version.begin())
        self.callback(generation.close)
        if payload.size:  # a worker may refuse it
            await placement.take()
        return generation

    async def pool(
        self, call: PoolRequest, model: Model, reply_id: str, salt: str | None
    ) -> tuple[list[PoolOutput], str]:
        """An output of `Model.output_shape` for each input, and the fingerprint of the worker that made them."""
        lengths = [len(pool_input.token_ids) for pool_input in call.inputs]
        shapes = [model.output_shape(length, call.dimensions) for length in lengths]
        if (values := sum(map(math.prod, shapes))) > _MAX_POOLED_VALUES:
            raise InvalidRequest(f"The outputs would hold {values} numbers; the most is {_MAX_POOLED_VALUES}.")
        tenant, size = self.admission.tenant, RequestSize(len(lengths), sum(lengths), 0)
        call.priority, call.cache_scope = tenant.priority(call.priority), tenant.cache_scope(salt)
        call.share.tenant, call.share.weight = tenant.name, tenant.config.weight
        with self._tracked("embeddings", model, reply_id) as stats:
            permit = await self.admission.admit(model.served_name, size)
            stats.admit(size.sequences)
            placement = self._placement(model, call.priority, size, MultimodalPayload(), stats)
            placement.routing.sequences = 1  # the worker feeds a call's inputs to its engine a few at a time
            try:
                response, worker = await placement.pool(call)
            finally:
                permit.release(size.prompt_tokens if stats.placed_at else 0)
            stats.pooled(size.sequences, size.prompt_tokens, response.queued_s)
        arrays = (np.frombuffer(output, "<f4") for output in response.outputs)
        return [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)], model.fingerprint(worker)

    @contextlib.asynccontextmanager
    async def _prechecked(self, request: GenerationRequest, model: Model, tensors: list[bytes]) -> AsyncIterator[None]:
        """Refuses a request that the queue has no room for, before work is spent on it. One with media or embeddings
        holds its place meanwhile, so that no more of them are decoded at once than could be admitted."""
        choices = len(request.prompts) * request.params.n
        if tensors and request.prompt_logprobs:
            raise InvalidRequest("prompt_embeds have no tokens for prompt_logprobs to score.")
        if tensors and choices > _MAX_STAGED_CHOICES:
            raise InvalidRequest(f"With prompt_embeds, n times the number of prompts is at most {_MAX_STAGED_CHOICES}.")
        sequences = choices if choices <= MAX_SEQUENCES else 1  # the planner refuses those, and for good
        with contextlib.ExitStack() as stack:
            if tensors or _has_media(request):
                stack.callback((await self.admission.hold(model.served_name, sequences)).release, 0)
            else:
                await self.admission.precheck(model.served_name, sequences)
            yield

    async def _stage(self, model: Model, tensors: list[bytes]) -> StagedPayload:
        """Only a worker can tell how many tokens prompt embeddings make."""
        workers = sorted(self.fleet.eligible(model.key), key=lambda worker: (worker.silent, worker.utilization))
        for worker in workers[: self.settings.max_failovers + 1]:
            with contextlib.suppress(WorkerLost):
                return await worker.stage(tensors)
        raise Unavailable(f"{model.name} has no worker ready.")

    def _placement(
        self, model: Model, priority: int, size: RequestSize, payload: MultimodalPayload, stats: RequestStats
    ) -> Placement:
        tenant, weight = self.admission.tenant.name, self.admission.tenant.config.weight
        routing = RoutingRequest(model.key, tenant, weight, priority, size.sequences, size.prompt_tokens)
        routing.size_class = size_class_of(size.sequences)
        return Placement(partial(self.fleet.place, model), routing, payload, self.settings.max_failovers, stats.placed)

    @contextlib.contextmanager
    def _tracked(self, operation: str, model: Model, reply_id: str) -> Iterator[RequestStats]:
        with tracing.span(f"{operation} {model.name}", SpanKind.INTERNAL) as span:
            span.set_attribute("gen_ai.operation.name", operation)
            metrics, logged = self.gateway.metrics, self.settings.enable_log_requests
            stats = RequestStats(metrics, span, self.admission, model, reply_id, logged=logged)
            self.gateway.in_progress += 1
            try:
                yield stats
            except Exception as error:
                stats.end(error if isinstance(error, RequestError) else RequestError.unexpected())
                raise
            finally:
                self.gateway.in_progress -= 1
                stats.end()

    @contextlib.contextmanager
    def _holding(self, payload: MultimodalPayload) -> Iterator[None]:
        """Few tokens can stand for many bytes, so the limit on queued tokens does not bound these."""
        size = payload.size
        if size and self.gateway.payload_bytes + size > _MAX_PAYLOAD_BYTES:
            raise Unavailable("The gateway holds too many media items and prompt embeddings already.")
        self.gateway.payload_bytes += size
        try:
            yield
        finally:
            self.gateway.payload_bytes -= size


def _has_media(request: GenerationRequest) -> bool:
    conversations = (source for source in (request.prefix, *request.prompts) if isinstance(source, Conversation))
    contents = (message.get("content") for conversation in conversations for message in conversation.messages)
    return any(part["type"] in MEDIA_KINDS for content in contents if isinstance(content, list) for part in content)


def _first_prompts_blocks(plan: Plan) -> PromptBlocks:
    media = MediaRows.of(plan.encoded.media) if plan.encoded.media else None
    return PromptBlocks(plan.prompts[0].token_ids, plan.common.cache_scope, plan.model.adapter, media)
