"""The path of every request: check, render, admit, generate. All that can be refused is refused before the last."""

import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial

from tercet import prompts
from tercet.errors import InvalidRequest
from tercet.settings import GatewaySettings
from tercet.v1 import render_pb2, worker_pb2
from tercet_gateway import sampling
from tercet_gateway.admission.gates import Gates
from tercet_gateway.fields import MAX_SEQUENCES
from tercet_gateway.fleet.fleet import Fleet, Model
from tercet_gateway.generation import Generation, Plan
from tercet_gateway.request import GenerationRequest

_log = logging.getLogger(__name__)
_MAX_PROMPT_LOGPROBS, _MAX_REPEATED = 1 << 20, 1 << 22


class Pipeline:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings, self.fleet, self.gates = settings, Fleet(settings), Gates(settings)
        self.in_progress = 0
        self._seeds = random.Random(settings.seed)

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        """However the block ends, the request's sequences are aborted and its lease is released."""
        with contextlib.ExitStack() as stack:
            self.in_progress += 1
            stack.callback(self._count_out)
            model = self.fleet.model(request.fields.model)
            plan = await self._plan(request, model)
            gate = self.gates[model.name]
            lease = await gate.admit(plan.num_choices, plan.prompt_tokens)
            stack.callback(gate.resize, lease, 0, 0)
            worker = self.fleet.worker(model)
            generation = Generation(plan, worker, partial(gate.resize, lease))
            stack.enter_context(worker.attach(generation))
            stack.callback(generation.close)
            if self.settings.enable_log_requests:
                _log_arrival(request, plan)
                stack.callback(_log_end, request, generation, time.monotonic())
            yield generation

    def _count_out(self) -> None:
        self.in_progress -= 1

    async def _plan(self, request: GenerationRequest, model: Model) -> Plan:
        fields = request.fields
        if (choices := request.num_prompts * fields.n) > MAX_SEQUENCES:
            raise InvalidRequest(f"n times the number of prompts is {choices}; the most is {MAX_SEQUENCES}.")
        common = worker_pb2.Sequence(
            sampling=sampling.sampling(request, model, self.settings.max_logprobs),
            priority=request.priority,
            cache_scope=(fields.cache_salt or "").encode(),
        )
        encoded = await self._encode(request, model)
        common.sampling.bad_words.extend(encoded.bad_words)
        sampling.check_bad_words(common.sampling)
        # Without a seed each prompt gets its own, so that equal prompts in one request are sampled apart.
        seeds = [self._seeds.getrandbits(63) if fields.seed == -1 else fields.seed for _ in encoded.prompts]
        rules = sampling.text_rules(request, model)
        scored = fields.n if isinstance(request.prompts, list) else 1  # a chat reply scores its prompt once
        plan = Plan(model.name, model.context_len, encoded.prompts[:], fields.n, scored, common, seeds, rules)
        _check_reply_size(request, plan)
        return plan

    async def _encode(self, request: GenerationRequest, model: Model) -> render_pb2.EncodeResponse:
        """Prompts that are ids already do not go to render."""
        limits, given = sampling.prompt_limits(request, model), request.prompts
        call = render_pb2.EncodeRequest(
            add_special_tokens=request.add_special_tokens, limits=limits, bad_words=request.fields.bad_words
        )
        ready = []
        for prompt in given if isinstance(given, Sequence) else [given]:
            if isinstance(prompt, render_pb2.Conversation):
                call.conversation.CopyFrom(prompt)
            elif isinstance(prompt, str):
                call.texts.texts.append(prompt)
            else:
                sampling.check_token_ids(prompt, model, "prompt", "prompt")
                ready.append(prompts.fit(prompt, limits, "prompt"))
        response = render_pb2.EncodeResponse() if ready and not call.bad_words else await self.fleet.encode(model, call)
        response.prompts.extend(ready)
        return response


def _check_reply_size(request: GenerationRequest, plan: Plan) -> None:
    """Generating takes time, which bounds it. What a reply says of its prompts is multiplied by `n` for nothing."""
    if request.prompt_logprobs:
        count = plan.prompt_tokens * plan.scored_samples * (plan.common.sampling.prompt_logprobs + 1)
        if count > _MAX_PROMPT_LOGPROBS:
            field = request.prompt_logprobs.field
            message = f"{field} asks for {count} logprobs of prompt tokens; the most is {_MAX_PROMPT_LOGPROBS}."
            raise InvalidRequest(message, param=field)
    given = sum(map(len, request.prompts)) if isinstance(request.prompts, list) else request.prompts.ByteSize()
    for field, size in (("echo", given), ("return_token_ids", plan.prompt_tokens)):
        if getattr(request.fields, field) and (repeated := (plan.n - 1) * size) > _MAX_REPEATED:
            raise InvalidRequest(f"{field} would repeat {repeated} characters or ids; the most is {_MAX_REPEATED}.")


def _log_arrival(request: GenerationRequest, plan: Plan) -> None:
    used = plan.common.sampling
    _log.info(
        "Request %r for %s: %d prompt tokens, %d choices, max_tokens %d, temperature %g, top_p %g, top_k %d, seed %d",
        *(request.id, plan.model_name, plan.prompt_tokens, plan.num_choices, used.max_tokens, used.temperature),
        *(used.top_p or 1, used.top_k, plan.seeds[0]),
    )
    if _log.isEnabledFor(logging.DEBUG):
        for prompt in plan.prompts:
            _log.debug("Request %r prompt: %r", request.id, plan.rules.vocabulary.decode(prompt.token_ids))


def _log_end(request: GenerationRequest, generation: Generation, started: float) -> None:
    _log.info(
        "Request %r ended with %d tokens in %.2f s",
        request.id,
        generation.completion_tokens,
        time.monotonic() - started,
    )
