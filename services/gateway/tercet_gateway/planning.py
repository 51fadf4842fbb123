"""From a request to a plan: render its prompts, and apply every check that needs the model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import orjson

from tercet.model import prompts, reasoning
from tercet.runtime.errors import InvalidRequest, MalformedRequest
from tercet.runtime.settings import HttpSettings
from tercet.v1 import render_pb2, worker_pb2
from tercet_gateway import reply_size, sampling
from tercet_gateway.fields import MAX_SEQUENCES
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.model import Model
from tercet_gateway.inputs import Inputs
from tercet_gateway.offload import offload
from tercet_gateway.output.choice import ChoiceDecoder, StepwiseDecoder, TextRules
from tercet_gateway.output.parsers.base import ParseRules
from tercet_gateway.output.parsers.factory import make_parser
from tercet_gateway.request import GenerationRequest


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check. Choice `i` is sample `i % n` of prompt `i // n`."""

    model: Model
    encoded: render_pb2.EncodeResponse
    n: int
    max_length: int  # of a prompt that is shorter, and its reply together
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
        return self.n * sum(map(self._max_tokens, self.prompts))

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
        if sample:  # the first scores the prompt for all, and the others find it in the prefix cache
            sequence.sampling.ClearField("prompt_logprobs")
        sequence.sampling.max_tokens = self._max_tokens(prompt)
        return sequence

    def decoder(self, index: int) -> ChoiceDecoder:
        state = self.prompts[index // self.n].reasoning
        parser = make_parser(replace(self.parsing, reasoning=state)) if self.parsing else None
        return (StepwiseDecoder if self.rules.stepwise else ChoiceDecoder)(index, self.rules, parser)

    def _max_tokens(self, prompt: render_pb2.Prompt) -> int:
        length, context_len = len(prompt.token_ids), self.model.context_len
        end = min(self.max_length, context_len) if length < self.max_length else context_len
        return min(self.common.sampling.max_tokens, end - length)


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
            sampling=await offload(sampling.sampling, request, model, self._settings.max_logprobs),
            adapter=model.adapter,
        )
        rules = sampling.text_rules(request, model)
        parsing = sampling.parse_rules(request, model, rules)
        encoded = await self._encode(request, model, embed_rows)
        common.sampling.bad_words.extend(encoded.bad_words)
        await offload(sampling.check_bad_words, common.sampling)
        # Without a seed each prompt gets its own, so that equal prompts in one request are sampled apart.
        seeds = [self._seeds.getrandbits(63) if fields.seed == -1 else fields.seed for _ in encoded.prompts]
        max_length = 0 if request.max_tokens else sampling.defaults(request, model).max_length
        plan = Plan(model, encoded, fields.n, max_length, common, seeds, rules, parsing)
        reply_size.check_prompts(request, plan.prompts, common.sampling)
        common.sampling.max_tokens = reply_size.max_tokens(
            request, common.sampling, plan.num_choices, plan.reply_tokens
        )
        return plan

    async def _encode(
        self, request: GenerationRequest, model: Model, embed_rows: Sequence[int]
    ) -> render_pb2.EncodeResponse:
        if request.thinking_token_budget is not None and not model.description.reasoning_parser:
            message = "thinking_token_budget needs a model that reasons; name its format with --reasoning-parser."
            raise InvalidRequest(message, param="thinking_token_budget")
        limits = sampling.prompt_limits(request, model)
        options = request.fields.mm_processor_kwargs
        call = await offload(
            Inputs(model, embed_rows).request,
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
            return_offsets=request.return_offsets or request.fields.return_token_offsets,
        )
        if request.or_calls:
            call.constraint.or_calls = True
        if call.images and request.prompt_logprobs:
            field = request.prompt_logprobs.field
            raise InvalidRequest(f"Images have no tokens for {field} to score.", param=field)
        guided = request.structured or request.thinking_token_budget is not None
        if guided or call.bad_words or not all(given.HasField("tokens") for given in call.inputs):
            return await self._fleet.encode(model, call)
        return await offload(_fit_ids, call, model)


def _fit_ids(call: render_pb2.EncodeRequest, model: Model) -> render_pb2.EncodeResponse:
    """Prompts that are ids already need nothing of render."""
    fitted, parser = [], model.description.reasoning_parser
    for index, given in enumerate(call.inputs):
        with prompts.prefix_errors_with_index("prompt", index, len(call.inputs)):
            fitted.append(prompt := prompts.fit(given.tokens.token_ids[:], call.limits, "prompt"))
        prompt.reasoning = call.reasoning or reasoning.state_after(prompt.token_ids[:], parser, model.vocabulary)
    return render_pb2.EncodeResponse(prompts=fitted)
