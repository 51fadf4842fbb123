"""The OpenAI Decisions dialect."""

from typing import Annotated, Any, Literal, NotRequired

from fastapi import Request, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator, with_config
from typing_extensions import TypedDict

from tercet.runtime.errors import quoted
from tercet_gateway.api.decisions.questions import (
    CHOICE,
    SCORE,
    YES_OR_NO,
    Option,
    Question,
    as_json,
    check_question_count,
)
from tercet_gateway.api.decisions.reading import Answer, Findings, Inquiry
from tercet_gateway.api.decisions.schema import FEW_FIELDS, Joint, few_fields
from tercet_gateway.fields import RequestFields
from tercet_gateway.schema import TEXT_OR_LIST, Json, at_most, by_type
from tercet_gateway.web import headers
from tercet_gateway.web.errors import json_response

_STRICT = ConfigDict(extra="forbid", strict=True)
_InputText = Annotated[str, Field(max_length=10 << 20)]
_Text = Annotated[str, Field(max_length=1 << 20)]


@with_config(_STRICT)
class _InputPart(TypedDict):
    type: Literal["input_text"]
    text: _InputText


@with_config(_STRICT)
class _InputMessage(TypedDict):
    type: NotRequired[Literal["message"]]
    role: Literal["user"]
    content: Annotated[
        Annotated[_InputText, Tag("<text>")]
        | Annotated[list[Annotated[_InputPart, FEW_FIELDS]], at_most(1 << 14), Tag("<list>")],
        TEXT_OR_LIST,
    ]


class _Strict(BaseModel):
    model_config = _STRICT

    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, value: Any) -> Any:
        return few_fields(value)


class _Choice(_Strict):
    value: Annotated[
        Annotated[_Text, Tag("<text>")] | Annotated[bool, Tag("<bool>")],
        Discriminator(lambda value: "<bool>" if isinstance(value, bool) else "<text>"),
    ]
    description: _Text | None = None


class _Level(_Strict):
    label: _Text
    description: _Text | None = None


class _Question(_Strict):
    instructions: _Text
    name: _Text = ""  # it may be left out, but may not be null

    def id(self, index: int) -> str:
        return f"{index} ({quoted(self.name)})" if self.name else str(index)


class _Predicate(_Question):
    type: Literal["predicate"]

    def translate(self, index: int) -> Question:
        return Question(self.id(index), YES_OR_NO, self.instructions, [Option(), Option()])

    def written(self, answer: Answer) -> Json:
        return {"probability": answer.shares[0]}


def _distinct(choices: list[_Choice]) -> list[_Choice]:
    if len({choice.value for choice in choices}) < len(choices):
        raise ValueError("two choices have the same value")
    return choices


class _ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: Annotated[list[_Choice], at_most(255), Field(min_length=2), AfterValidator(_distinct)]

    def translate(self, index: int) -> Question:
        options = [Option(as_json(choice.value), choice.description or "") for choice in self.choices]
        return Question(self.id(index), CHOICE, self.instructions, options)

    def written(self, answer: Answer) -> Json:
        values = [choice.value for choice in self.choices]
        shares = [{"value": value, "probability": share} for value, share in zip(values, answer.shares, strict=True)]
        return {"choice": values[answer.top], "probabilities": shares, "confidence": answer.confidence}


class _ScoreQuestion(_Question):
    type: Literal["score"]
    levels: Annotated[list[_Level], at_most(10), Field(min_length=2)]

    def translate(self, index: int) -> Question:
        options = [Option(level.label, level.description or "") for level in self.levels]
        return Question(self.id(index), SCORE, self.instructions, options)

    def written(self, answer: Answer) -> Json:
        shares = [
            {"value": value, "label": level.label, "probability": answer.shares[value]}
            for value, level in enumerate(self.levels)
        ]
        return {"score": answer.score, "probabilities": shares, "confidence": answer.confidence}


_AnyQuestion = Annotated[
    Annotated[_Predicate, Tag("<predicate>")]
    | Annotated[_ChoiceQuestion, Tag("<choice>")]
    | Annotated[_ScoreQuestion, Tag("<score>")],
    by_type(
        custom_error_type="question_type",
        custom_error_message="A question is an object whose type is predicate, choice or score",
    ),
]


class DecisionsRequest(_Strict):
    model: _Text
    input: Annotated[
        Annotated[_InputText, Tag("<text>")]
        | Annotated[list[Annotated[_InputMessage, FEW_FIELDS]], at_most(1 << 17), Tag("<list>")],
        TEXT_OR_LIST,
    ]
    questions: Annotated[list[_AnyQuestion], at_most(200), Field(min_length=1)]
    safety_identifier: Annotated[str, Field(max_length=128)] | None = None
    joint: Joint = False
    cache_salt: str | None = None

    def translate(self, http: Request) -> Inquiry:
        check_question_count(len(self.questions))
        fields = RequestFields(cache_salt=self.cache_salt)  # which checks the salt
        return Inquiry(
            id=headers.reply_id("decision-", http, fields),
            model=self.model,
            state=self.input if isinstance(self.input, str) else "\n\n".join(map(_text_of, self.input)),
            questions=[question.translate(index) for index, question in enumerate(self.questions)],
            priority=headers.priority(http, fields),
            cache_salt=self.cache_salt,
        )

    def reply(self, findings: Findings) -> Response:
        answers = [
            {"type": question.type, "name": question.name if "name" in question.model_fields_set else None}
            | question.written(answer)
            for question, answer in zip(self.questions, findings.answers, strict=True)
        ]
        return json_response({"model": findings.model, "answers": answers, "usage": findings.usage.to_responses_json()})


def _text_of(message: _InputMessage) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
