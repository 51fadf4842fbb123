"""From a request to a plan: render its prompts, and apply every check that needs the model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import orjson

from tercet import prompts, reasoning
from tercet.errors import InvalidRequest, MalformedRequest
from tercet.settings import HttpSettings
from tercet.v1 import render_pb2, worker_pb2
from tercet_gateway import sampling
from tercet_gateway.fields import MAX_SEQUENCES
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.model import Model
from tercet_gateway.inputs import Inputs
from tercet_gateway.output.choice import ChoiceDecoder, StepwiseDecoder, TextRules
from tercet_gateway.output.parsers.base import ParseRules
from tercet_gateway.output.parsers.factory import make_parser
from tercet_gateway.request import Conversation, GenerationRequest

_MAX_PROMPT_LOGPROBS, _MAX_REPEATED = 1 << 20, 1 << 22


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check. Choice `i` is sample `i % n` of prompt `i // n`."""

    model: Model
    encoded: render_pb2.EncodeResponse
    n: int
    scored_samples: int  # how many of each prompt's samples report its logprobs
    common: worker_pb2.Sequence  # what all the sequences share
    seeds: Sequence[int]  # one for each prompt
    rules: TextRules
    parsing: ParseRules | None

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
        most, context_len = self.common.sampling.max_tokens, self.model.context_len
        return self.n * sum(min(most, context_len - len(prompt.token_ids)) for prompt in self.prompts)

    @property
    def reasons(self) -> bool:
        return bool(self.parsing and self.parsing.reasoning_parser)

    def sequence(self, index: int) -> worker_pb2.Sequence:
        number, sample = divmod(index, self.n)
        prompt = self.prompts[number]
        sequence = worker_pb2.Sequence(prompt_token_ids=prompt.token_ids, seed=self.seeds[number], choice_index=sample)
        sequence.MergeFrom(self.common)
        if prompt.reasoning in self.encoded.guides:
            sequence.guide.CopyFrom(self.encoded.guides[prompt.reasoning])
        if sample >= self.scored_samples:
            sequence.sampling.ClearField("prompt_logprobs")
        room = self.model.context_len - len(prompt.token_ids)
        sequence.sampling.max_tokens = min(sequence.sampling.max_tokens, room)
        return sequence

    def decoder(self, index: int) -> ChoiceDecoder:
        state = self.prompts[index // self.n].reasoning
        parser = make_parser(replace(self.parsing, reasoning=state)) if self.parsing else None
        return (StepwiseDecoder if self.rules.stepwise else ChoiceDecoder)(index, self.rules, parser)


class Planner:
    def __init__(self, fleet: Fleet, settings: HttpSettings) -> None:
        self._fleet, self._settings, self._seeds = fleet, settings, random.Random(settings.seed)

    async def plan(self, request: GenerationRequest, model: Model, embed_rows: Sequence[int] = ()) -> Plan:
        fields = request.fields
        if (choices := len(request.prompts) * fields.n) > MAX_SEQUENCES:
            raise InvalidRequest(f"n times the number of prompts is {choices}; the most is {MAX_SEQUENCES}.")
        if len(fields.stop) > (most := max(self._settings.max_stop_strings, request.stop_strings_allowed)):
            message = f"stop has {len(fields.stop)} strings; the most is {most} (--max-stop-strings)."
            raise MalformedRequest(message, param="body.stop")  # as any list that is too long is
        common = worker_pb2.Sequence(
            sampling=sampling.sampling(request, model, self._settings.max_logprobs),
            adapter=model.adapter,
        )
        rules = sampling.text_rules(request, model)
        parsing = sampling.parse_rules(request, model, rules)
        encoded = await self._encode(request, model, embed_rows)
        common.sampling.bad_words.extend(encoded.bad_words)
        sampling.check_bad_words(common.sampling)
        # Without a seed each prompt gets its own, so that equal prompts in one request are sampled apart.
        seeds = [self._seeds.getrandbits(63) if fields.seed == -1 else fields.seed for _ in encoded.prompts]
        plan = Plan(
            model, encoded, fields.n, fields.n if request.scores_every_sample else 1, common, seeds, rules, parsing
        )
        _check_reply_size(request, plan)
        return plan

    async def _encode(
        self, request: GenerationRequest, model: Model, embed_rows: Sequence[int]
    ) -> render_pb2.EncodeResponse:
        if request.thinking_token_budget is not None and not model.description.reasoning_parser:
            message = "thinking_token_budget needs a model that reasons; name its format with --reasoning-parser."
            raise InvalidRequest(message, param="thinking_token_budget")
        limits = sampling.prompt_limits(request, model)
        options = request.fields.mm_processor_kwargs
        call = Inputs(model, embed_rows).request(
            request.prompts,
            request.opening,
            image_options_json=orjson.dumps(options) if options else b"",
            chat=request.chat,
            add_special_tokens=request.add_special_tokens,
            limits=limits,
            bad_words=request.fields.bad_words,
            constraint=request.structured[1].constraint(request.structured[0]) if request.structured else None,
            thinking_token_budget=request.thinking_token_budget,
            reasoning=request.reasoning,
            return_offsets=request.fields.return_token_offsets,
        )
        if request.or_calls:
            call.constraint.or_calls = True
        if call.images and request.prompt_logprobs:
            field = request.prompt_logprobs.field
            raise InvalidRequest(f"Images have no tokens for {field} to score.", param=field)
        guided = request.structured or request.thinking_token_budget is not None
        if guided or call.bad_words or not all(given.HasField("tokens") for given in call.inputs):
            return await self._fleet.encode(model, call)
        # Prompts that are ids already need nothing of render.
        fitted = [prompts.fit(given.tokens.token_ids[:], limits, "prompt") for given in call.inputs]
        for prompt in fitted:
            parser = model.description.reasoning_parser
            prompt.reasoning = request.reasoning or reasoning.state_after(prompt.token_ids[:], parser, model.vocabulary)
        return render_pb2.EncodeResponse(prompts=fitted)


def _check_reply_size(request: GenerationRequest, plan: Plan) -> None:
    """Generating takes time, which bounds it. What a reply says of its prompts is multiplied by `n` for nothing."""
    if request.prompt_logprobs:
        count = plan.prompt_tokens * plan.scored_samples * (plan.common.sampling.prompt_logprobs + 1)
        if count > _MAX_PROMPT_LOGPROBS:
            field = request.prompt_logprobs.field
            message = f"{field} asks for {count} logprobs of prompt tokens; the most is {_MAX_PROMPT_LOGPROBS}."
            raise InvalidRequest(message, param=field)
    if plan.n > 1 and (request.fields.echo or request.fields.return_token_ids):
        given = sum(len(orjson.dumps(p.messages[-1]) if isinstance(p, Conversation) else p) for p in request.prompts)
        for field, size in (("echo", given), ("return_token_ids", plan.prompt_tokens)):
            if getattr(request.fields, field) and (repeated := (plan.n - 1) * size) > _MAX_REPEATED:
                raise InvalidRequest(f"{field} would repeat {repeated} characters or ids; the most is {_MAX_REPEATED}.")
