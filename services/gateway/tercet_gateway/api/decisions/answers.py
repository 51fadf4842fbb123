"""Each question is a one-token generation, and its answer is its labels' probabilities."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import orjson

from tercet.runtime.errors import InvalidRequest, PromptTooLong, Unsupported
from tercet.v1.model_pb2 import TASK_GENERATE
from tercet.v1.render_pb2 import ChatOptions
from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.api.decisions.orders import Ordering, orderings
from tercet_gateway.api.decisions.questions import Question
from tercet_gateway.protocol.request import Conversation, GenerationRequest, NamedValue, PromptSuffix
from tercet_gateway.protocol.sampling_params import SamplingParams
from tercet_gateway.serving.generation import Usage
from tercet_gateway.serving.pipeline import Pipeline

_FLOOR = -1e30  # in place of minus infinity, which less itself is NaN


@dataclass(frozen=True)
class DecisionRequest:
    id: str
    model: str | None
    state: str
    questions: Sequence[Question]
    priority: int
    cache_salt: str | None
    average_orders: bool
    instructions: str = ""
    media: Mapping[str, Sequence[str]] = field(default_factory=dict)  # URLs, by the type of their parts
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    probabilities: list[float]  # one for each option; they add up to 1
    label_mass: float
    argmax_is_label: bool
    top: int  # the likeliest option
    order_agreement: float = 1.0  # the share of its prompts in which that one is the likeliest

    @classmethod
    def at(cls, position: TokenLogprobs, label_ids: Sequence[int]) -> "Answer":
        reported = dict(zip(position.token_ids, position.logprobs, strict=True))
        logprobs = [max(_FLOOR, reported[token_id]) for token_id in label_ids]
        best = max(logprobs)
        weights = [math.exp(logprob - best) for logprob in logprobs]
        total = math.fsum(weights)
        mass = min(1.0, total * math.exp(best))  # rounding in float32 can take it past 1
        probabilities = [weight / total for weight in weights]
        return cls(probabilities, mass, position.token_ids[0] in label_ids, probabilities.index(max(probabilities)))

    @classmethod
    def mean(cls, answers: Sequence["Answer"], orders: Sequence[Ordering]) -> "Answer":
        """With the options in the caller's order. A tie goes to the one that is first in the first prompt."""
        pairs = [(answer, order.places) for answer, order in zip(answers, orders, strict=True)]
        options = sorted(range(len(first := orders[0].places)), key=first.__getitem__)
        probabilities = [
            statistics.fmean(answer.probabilities[places[option]] for answer, places in pairs)
            for option in range(len(options))
        ]
        top = max(options, key=probabilities.__getitem__)
        return cls(
            probabilities,
            statistics.fmean(answer.label_mass for answer in answers),
            all(answer.argmax_is_label for answer in answers),
            top,
            statistics.fmean(answer.top == places[top] for answer, places in pairs),
        )

    @property
    def confidence(self) -> float:
        return max(self.probabilities) * self.label_mass

    @property
    def score(self) -> float:
        return math.fsum(level * share for level, share in enumerate(self.probabilities))


class DecisionResult(NamedTuple):
    model: str
    answers: list[Answer]
    usage: Usage


async def decide(pipeline: Pipeline, decision: DecisionRequest) -> DecisionResult:
    urls = itertools.chain.from_iterable(decision.media.values())
    await pipeline.version.for_content(decision.model, TASK_GENERATE, [decision.state, *urls])
    model = pipeline.catalog.model(decision.model, needs_worker=False)
    if not model.description.HasField("labels"):
        raise Unsupported(f"{model.name} cannot serve decisions; its render service logs why at start-up.")
    labels, orders = model.description.labels, orderings(decision.questions, average=decision.average_orders)
    questions = [order.question for own in orders for order in own]
    label_ids = [[labels.token_ids[label] for label in question.labels] for question in questions]
    request, ending = _request(decision, questions, sorted(set().union(*label_ids))), labels.prompt_ending[:]
    try:
        generation = await pipeline.generate(await pipeline.plan(request))
        for question, prompt in zip(questions, generation.plan.prompts, strict=True):
            if ending and prompt.token_ids[-len(ending) :] != ending:
                raise InvalidRequest(
                    f"The chat template ends the prompt of question {question.id} in a way that the labels were "
                    "not found for; check chat_template_kwargs."
                )
        choices = await generation.choices()
    except PromptTooLong as error:
        question = questions[await _first_too_long(pipeline, request)]
        raise InvalidRequest(
            f"The state and question {question.id} make a prompt of more than {model.context_len - 1} tokens, the most "
            "that leaves room for an answer. Nothing is truncated, so shorten them.",
            param=error.param or "input_tokens",
        ) from error
    except InvalidRequest as error:
        raise InvalidRequest(error.message) from error  # its param would name a field of chat's
    found = (Answer.at(choice.logprobs[0], ids) for choice, ids in zip(choices, label_ids, strict=True))
    answers = [Answer.mean([*itertools.islice(found, len(own))], own) for own in orders]
    return DecisionResult(model.name, answers, generation.usage)


def _request(decision: DecisionRequest, questions: Sequence[Question], label_ids: list[int]) -> GenerationRequest:
    media = [{"type": kind, kind: {"url": url}} for kind, urls in decision.media.items() for url in urls]
    system = [{"role": "system", "content": decision.instructions}] if decision.instructions else []
    user = {"role": "user", "content": [*media, {"type": "text", "text": decision.state}]}
    variables = {**decision.variables, "enable_thinking": False}
    return GenerationRequest(
        id=decision.id,
        prefix=Conversation([*system, user], []),
        prompts=[PromptSuffix(question.wording()) for question in questions],
        params=SamplingParams(
            model=decision.model, cache_salt=decision.cache_salt, temperature=0, logprob_token_ids=label_ids
        ),
        priority=decision.priority,
        max_tokens=NamedValue(1, "max_tokens"),
        logprobs=NamedValue(0, "logprobs"),
        chat=ChatOptions(variables_json=orjson.dumps(variables), add_generation_prompt=True),
        model_defaults=False,
    )


async def _first_too_long(pipeline: Pipeline, request: GenerationRequest) -> int:
    """Render does not say which prompt it refused. Bisecting costs no more tokenizing than the request itself could."""
    start, end = 0, len(request.prompts)
    while end - start > 1:
        middle = (start + end) // 2
        try:
            await pipeline.planner.render(replace(request, prompts=request.prompts[start:middle]))
            start = middle
        except InvalidRequest:
            end = middle
    return start
