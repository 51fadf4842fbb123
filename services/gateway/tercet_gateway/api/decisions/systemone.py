"""The TypeSafe System One dialect."""

import time
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StrictBool, model_validator

from tercet.runtime.errors import InvalidRequest, quoted
from tercet_gateway.api.decisions import questions
from tercet_gateway.api.decisions.answers import Answer, DecisionRequest, DecisionResult
from tercet_gateway.api.decisions.questions import CHOICE, SCORE, YES_OR_NO, Joint, Option, Question
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.request import Overrides
from tercet_gateway.protocol.schema import Json, at_most

_Urls = Annotated[list[str], at_most(1024)]


class SystemOneQuestion(BaseModel):
    model_config = ConfigDict(extra="allow")  # an unknown field breaks a rule, rather than the schema

    type: str
    instructions: Any = None
    criteria: Any = None

    def translate(self, key: str) -> Question:
        if not key:
            raise InvalidRequest("questions has an empty id.")
        label = quoted(key)
        if self.model_extra:
            raise InvalidRequest(f"Question {label} has the unknown field {quoted(next(iter(self.model_extra)))}.")
        match self.type, self.criteria:
            case "choice", dict(named):
                questions.check_option_count(label, kind := CHOICE, len(named))
                options = [Option(name, _optional(description)) for name, description in named.items()]
            case "score", list(levels):
                questions.check_option_count(label, kind := SCORE, len(levels))
                options = [Option(questions.as_text(level)) for level in levels]
            case "noul", None | dict() as raw if (sides := raw or {}).keys() <= {"true", "false"}:
                kind, options = YES_OR_NO, [Option("", _optional(sides.get(side))) for side in ("true", "false")]
            case known, _ if known in _CRITERIA:
                raise InvalidRequest(f"The criteria of question {label} must be {_CRITERIA[known]}.")
            case unknown, _:
                raise InvalidRequest(
                    f"Question {label} has the type {quoted(unknown)}; the types are {', '.join(_CRITERIA)}."
                )
        return Question(label, kind, _optional(self.instructions), options)


_CRITERIA = {
    "choice": "an object of option names and their descriptions",
    "noul": "null, or an object with no keys but true and false",
    "score": "a list of level names",
}


def _optional(value: Any) -> str:
    return "" if value is None else questions.as_text(value)


def _counted(value: Any) -> Any:
    if isinstance(value, dict):
        questions.check_question_count(len(value))
    return value


class SystemOneRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    priority: fields.Priority = 0
    cache_salt: fields.CacheSalt = None
    request_id: fields.RequestId = None
    state: Any
    questions: Annotated[dict[str, SystemOneQuestion], BeforeValidator(_counted)]
    instructions: str = ""
    images: _Urls = []
    audio: _Urls = []
    videos: _Urls = []
    chat_template_kwargs: dict[str, Any] = {}
    average_orders: StrictBool = False
    joint: Joint = False

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, body: Any) -> Any:
        """But a null state is a state, a null joint is no boolean, and an unknown field is unknown even when null."""
        if not isinstance(questions.few_fields(body), dict):
            return body
        optional = cls.model_fields.keys() - {"state", "joint"}
        return {name: value for name, value in body.items() if value is not None or name not in optional}

    def to_request(self, overrides: Overrides) -> DecisionRequest:
        if self.chat_template_kwargs.get("enable_thinking"):
            raise InvalidRequest("enable_thinking cannot be true, since the answer is read from the first token.")
        return DecisionRequest(
            id=overrides.reply_id("decision-", self.request_id),
            model=self.model,
            state=questions.as_text(self.state),
            questions=[question.translate(key) for key, question in self.questions.items()],
            priority=overrides.priority_or(self.priority),
            cache_salt=self.cache_salt,
            average_orders=self.average_orders,
            instructions=self.instructions,
            media={"image_url": self.images, "video_url": self.videos, "audio_url": self.audio},
            variables=self.chat_template_kwargs,
        )

    def reply(self, decision: DecisionRequest, result: DecisionResult) -> Json:
        answers, diagnostics = {}, {}
        for (key, raw), question, answer in zip(
            self.questions.items(), decision.questions, result.answers, strict=True
        ):
            answers[key] = {"type": raw.type, **_written(question, answer), "confidence": answer.confidence}
            diagnostics[key] = {"label_mass": answer.label_mass, "argmax_is_label": answer.argmax_is_label}
            if self.average_orders and question.kind is CHOICE:
                diagnostics[key]["order_agreement"] = answer.order_agreement
        return {
            "id": decision.id,
            "object": "structured_decision",
            "created": int(time.time()),
            "model": result.model,
            "answers": answers,
            "usage": {"input_tokens": result.usage.prompt_tokens, "output_tokens": result.usage.completion_tokens},
            "diagnostics": diagnostics,
            "joint": None,
        }


def _written(question: Question, answer: Answer) -> Json:
    names = [option.name for option in question.options]
    if question.kind is CHOICE:
        return {"choice": names[answer.top], "probabilities": dict(zip(names, answer.probabilities, strict=True))}
    probabilities = dict(zip(question.labels, answer.probabilities, strict=True))
    if question.kind is YES_OR_NO:
        return {"noul": probabilities["yes"], "probabilities": probabilities}
    legend = dict(zip(question.labels, names, strict=True))
    return {"score": answer.score, "legend": legend, "probabilities": probabilities}
