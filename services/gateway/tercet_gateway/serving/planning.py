"""From a request to a plan: render its prompts, and apply every check that needs the model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import orjson

from tercet.model import prompts
from tercet.replies.parser import ParserParams, ReplyParser
from tercet.replies.reasoning import state_after
from tercet.runtime.errors import InvalidRequest, MalformedRequest, Unavailable
from tercet.runtime.settings import HttpSettings
from tercet.v1 import render_pb2, worker_pb2
from tercet.v1.journal_pb2 import StoredPlan
from tercet_gateway.catalog.catalog import Catalog
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.model import Model
from tercet_gateway.output.checks import SchemaChecks
from tercet_gateway.output.choice import ChoiceDecoder, DecodeParams, StepwiseDecoder
from tercet_gateway.protocol.fields import MAX_SEQUENCES
from tercet_gateway.protocol.request import GenerationRequest, PromptSource
from tercet_gateway.protocol.schema import INT32, Json
from tercet_gateway.serving import reply_size, sampling
from tercet_gateway.serving.inputs import Inputs
from tercet_gateway.serving.offload import offload


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check. Choice `i` is sample `i % n` of prompt `i // n`."""

    request: GenerationRequest
    model: Model
    encoded: render_pb2.EncodeResponse
    n: int
    max_length: int  # of a prompt that is shorter, and its reply together
    common: worker_pb2.Sequence  # what all the sequences share
    seeds: Sequence[int]  # one for each prompt
    decoding: DecodeParams
    parsing: ParserParams | None  # None if the reply has no markup to find
    holds_calls: bool  # a grammar does
    answer_schema: str  # that the finished answer is checked against, if any

    @property
    def prompts(self) -> Sequence[render_pb2.Prompt]:
        return self.encoded.prompts

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    @cached_property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    @property
    def reply_tokens(self) -> int:
        """The most that it can generate."""
        return self.n * sum(map(self._max_tokens, self.prompts))

    @property
    def reasons(self) -> bool:
        return self.request.parsing is not None and self.model.reasons

    def sequence(self, index: int) -> worker_pb2.Sequence:
        number, sample = divmod(index, self.n)
        prompt = self.prompts[number]
        sequence = worker_pb2.Sequence(prompt_token_ids=prompt.token_ids, seed=self.seeds[number], choice_index=sample)
        sequence.MergeFrom(self.common)
        if prompt.reasoning in self.encoded.guides:
            sequence.guide.CopyFrom(self.encoded.guides[prompt.reasoning])
        if sample:  # the first scores the prompt for all, and the others find it in the prefix cache
            sequence.sampling.ClearField("prompt_logprobs")
        sequence.sampling.max_tokens = self._max_tokens(prompt)
        return sequence

    def decoder(self, index: int) -> ChoiceDecoder:
        state = self.prompts[index // self.n].reasoning
        parsing = replace(self.parsing, reasoning=state) if self.parsing else None
        shows_markup = parsing is not None and self.request.parsing is None
        checks: SchemaChecks | ChoiceDecoder | None = None
        if self.answer_schema or (parsing and parsing.schemas):
            checks = SchemaChecks(self.answer_schema, parsing.schemas if parsing else {})
            if shows_markup or self.decoding.include_stop:
                plain = DecodeParams(self.model.vocabulary, self.decoding.eos_token_ids)
                checks = ChoiceDecoder(index, plain, ReplyParser(parsing) if parsing else None, checks)
        parser = ReplyParser(parsing) if parsing and not shows_markup else None
        return (StepwiseDecoder if self.decoding.stepwise else ChoiceDecoder)(index, self.decoding, parser, checks)

    def to_stored(self) -> StoredPlan:
        model = self.model
        own = StoredPlan(encoded=self.encoded, common=self.common, seeds=self.seeds, description=model.description)
        own.model, own.context_len, own.render_version = model.name, model.context_len, model.render_version
        return own

    def _max_tokens(self, prompt: render_pb2.Prompt) -> int:
        length, context_len = len(prompt.token_ids), self.model.context_len
        end = min(self.max_length, context_len) if length < self.max_length else context_len
        return min(self.common.sampling.max_tokens, end - length)


class Planner:
    def __init__(self, fleet: Fleet, catalog: Catalog, settings: HttpSettings, seeds: random.Random) -> None:
        self._fleet, self._catalog, self._settings, self._seeds = fleet, catalog, settings, seeds

    async def plan(self, request: GenerationRequest, model: Model, embed_rows: Sequence[int] = ()) -> Plan:
        params = request.params
        if (choices := len(request.prompts) * params.n) > MAX_SEQUENCES:
            raise InvalidRequest(f"n times the number of prompts is {choices}; the most is {MAX_SEQUENCES}.")
        if len(params.stop) > (most := max(self._settings.max_stop_strings, request.stop_strings_allowed)):
            message = f"stop has {len(params.stop)} strings; the most is {most} (--max-stop-strings)."
            raise MalformedRequest(message, param="body.stop")  # as any list that is too long is
        calls = await offload(sampling.call_constraint, request, model) if request.tools.functions else None
        common = worker_pb2.Sequence(
            sampling=await offload(sampling.to_proto, request, model, self._settings.max_logprobs),
            adapter=model.adapter,
        )
        constraint = _constraint(request)
        encoded = await self._encode(request, model, embed_rows, constraint, calls)
        encoded.media.extend(request.media)
        common.sampling.bad_words.extend(encoded.bad_words)
        await offload(sampling.check_bad_words, common.sampling)
        # Without a seed each prompt gets its own, so that equal prompts in one request are sampled apart.
        seeds = [self._seeds.getrandbits(63) if params.seed == -1 else params.seed for _ in encoded.prompts]
        plan = _assemble(request, model, encoded, common, seeds, constraint, holds_calls=calls is not None)
        reply_size.check_prompts(request, plan.prompts, common.sampling)
        common.sampling.max_tokens = reply_size.max_tokens(
            request, common.sampling, plan.num_choices, plan.reply_tokens
        )
        return plan

    async def restore(self, request: GenerationRequest, stored: StoredPlan) -> Plan:
        """The plan that another gateway made. Only the tokenizer need be the same now."""
        model = self._catalog.resume(stored.model, stored.description.model)
        if not model.matches(stored.description.model):
            raise Unavailable(f"{stored.model} no longer has the tokenizer that began this reply.")
        model = replace(model, context_len=stored.context_len, description=stored.description)
        model = replace(model, render_version=stored.render_version, adapter=stored.common.adapter)
        holds = bool(request.tools.functions) and await offload(sampling.call_constraint, request, model) is not None
        return _assemble(
            request, model, stored.encoded, stored.common, stored.seeds, _constraint(request), holds_calls=holds
        )

    async def render(self, request: GenerationRequest) -> Plan:
        """A plan that will not be run, and so needs no worker."""
        return await self.plan(request, self._catalog.model(request.params.model, needs_worker=False))

    def max_tokenize_tokens(self, model: Model) -> int:
        return min(self._settings.max_tokenize_tokens or max(2 * model.context_len, 131072), INT32[1])

    async def tokenize(self, model: Model, source: PromptSource, media_options: Json, **rest: Any) -> render_pb2.Prompt:
        """Unlike a prompt that is to be answered, it may be longer than the context, and has no negative ids."""
        call = await offload(
            Inputs(model).request,
            [source],
            media_options_json=orjson.dumps(media_options),
            limits=render_pb2.PromptLimits(context_len=self.max_tokenize_tokens(model), only_tokenizing=True),
            reasoning=render_pb2.REASONING_ENDED,
            **rest,
        )
        [prompt] = (encoded := await self._fleet.encode(model, call)).prompts
        if encoded.media:
            prompt.token_ids[:] = prompts.public_token_ids(prompt.token_ids, encoded.media)
        return prompt

    async def count_tokens(self, request: GenerationRequest) -> int:
        [source], model = request.prompts, self._catalog.model(request.params.model, needs_worker=False)
        prompt = await self.tokenize(model, source, request.params.mm_processor_kwargs, chat=request.chat)
        return min(len(prompt.token_ids), sampling.prompt_limits(request, model).keep_tokens or len(prompt.token_ids))

    async def _encode(
        self,
        request: GenerationRequest,
        model: Model,
        embed_rows: Sequence[int],
        constraint: render_pb2.Constraint | None,
        calls: render_pb2.CallConstraint | None,
    ) -> render_pb2.EncodeResponse:
        if request.params.thinking_budget is not None and not model.reasons:
            message = "thinking_token_budget needs a model that reasons; name its format with --reasoning-parser."
            raise InvalidRequest(message, param="thinking_token_budget")
        limits = sampling.prompt_limits(request, model)
        options = request.params.mm_processor_kwargs
        call = await offload(
            Inputs(model, embed_rows).request,
            request.prompts,
            request.prefix,
            media_options_json=orjson.dumps(options) if options else b"",
            chat=request.chat,
            add_special_tokens=request.add_special_tokens,
            limits=limits,
            bad_words=request.params.bad_words,
            constraint=constraint,
            calls=calls,
            thinking_token_budget=request.params.thinking_budget,
            reasoning=request.reasoning,
            return_offsets=request.return_offsets or request.params.return_token_offsets,
        )
        if call.media and request.prompt_logprobs:
            field = request.prompt_logprobs.field
            raise InvalidRequest(f"Images, video and audio have no tokens for {field} to score.", param=field)
        guided = constraint or calls or request.params.thinking_budget is not None
        if guided or call.bad_words or not all(item.HasField("tokens") for item in call.inputs):
            return await self._fleet.encode(model, call)
        return await offload(_fit_ids, call, model)


def _constraint(request: GenerationRequest) -> render_pb2.Constraint | None:
    return request.constraint[1].constraint(request.constraint[0]) if request.constraint else None


def _assemble(
    request: GenerationRequest,
    model: Model,
    encoded: render_pb2.EncodeResponse,
    common: worker_pb2.Sequence,
    seeds: Sequence[int],
    constraint: render_pb2.Constraint | None,
    *,
    holds_calls: bool,
) -> Plan:
    decoding = sampling.decode_params(request, model)
    parsing = sampling.parser_params(request, model, decoding, holds_calls=holds_calls)
    max_length = 0 if request.max_tokens else sampling.defaults(request, model).max_length
    n, schema = request.params.n, constraint.json_schema if constraint else ""
    return Plan(request, model, encoded, n, max_length, common, seeds, decoding, parsing, holds_calls, schema)


def _fit_ids(call: render_pb2.EncodeRequest, model: Model) -> render_pb2.EncodeResponse:
    """Prompts that are ids already need nothing of render."""
    fitted, reply_format = [], model.description.reply_format
    for index, item in enumerate(call.inputs):
        with prompts.prefix_errors_with_index("prompt", index, len(call.inputs)):
            fitted.append(prompt := prompts.fit(item.tokens.token_ids[:], call.limits, "prompt"))
        prompt.reasoning = call.reasoning or state_after(prompt.token_ids[:], reply_format, model.vocabulary)
    return render_pb2.EncodeResponse(prompts=fitted)
