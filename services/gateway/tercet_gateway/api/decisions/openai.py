"""The OpenAI Decisions dialect."""

from typing import Annotated, Literal, NotRequired, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator, with_config
from typing_extensions import TypedDict

from tercet.runtime.errors import quoted
from tercet_gateway.api.decisions import questions
from tercet_gateway.api.decisions.answers import Answer, DecisionRequest, DecisionResult
from tercet_gateway.api.decisions.questions import CHOICE, FEW_FIELDS, SCORE, YES_OR_NO, Joint, Option, Question
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.request import Overrides
from tercet_gateway.protocol.schema import TEXT_OR_LIST, Json, at_most, by_type

_STRICT = ConfigDict(extra="forbid", strict=True)
_InputText = Annotated[str, Field(max_length=10 << 20)]
_Text = Annotated[str, Field(max_length=1 << 20)]
_List = TypeVar("_List")
_TextOr = Annotated[Annotated[_InputText, Tag("<text>")] | Annotated[_List, Tag("<list>")], TEXT_OR_LIST]


@with_config(_STRICT)
class _InputPart(TypedDict):
    type: Literal["input_text"]
    text: _InputText


@with_config(_STRICT)
class _InputMessage(TypedDict):
    type: NotRequired[Literal["message"]]
    role: Literal["user"]
    content: _TextOr[Annotated[list[Annotated[_InputPart, FEW_FIELDS]], at_most(1 << 14)]]


class _Strict(BaseModel):
    model_config = _STRICT
    _few_fields = model_validator(mode="before")(staticmethod(questions.few_fields))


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
        return {"probability": answer.probabilities[0]}


def _distinct(choices: list[_Choice]) -> list[_Choice]:
    if len({choice.value for choice in choices}) < len(choices):
        raise ValueError("two choices have the same value")
    return choices


class _ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: Annotated[list[_Choice], at_most(255), Field(min_length=2), AfterValidator(_distinct)]

    def translate(self, index: int) -> Question:
        options = [Option(questions.as_json(choice.value), choice.description or "") for choice in self.choices]
        return Question(self.id(index), CHOICE, self.instructions, options)

    def written(self, answer: Answer) -> Json:
        values = [choice.value for choice in self.choices]
        probabilities = [
            {"value": value, "probability": p} for value, p in zip(values, answer.probabilities, strict=True)
        ]
        return {"choice": values[answer.top], "probabilities": probabilities, "confidence": answer.confidence}


class _ScoreQuestion(_Question):
    type: Literal["score"]
    levels: Annotated[list[_Level], at_most(10), Field(min_length=2)]

    def translate(self, index: int) -> Question:
        options = [Option(level.label, level.description or "") for level in self.levels]
        return Question(self.id(index), SCORE, self.instructions, options)

    def written(self, answer: Answer) -> Json:
        probabilities = [
            {"value": value, "label": level.label, "probability": answer.probabilities[value]}
            for value, level in enumerate(self.levels)
        ]
        return {"score": answer.score, "probabilities": probabilities, "confidence": answer.confidence}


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
    input: _TextOr[Annotated[list[Annotated[_InputMessage, FEW_FIELDS]], at_most(1 << 17)]]
    questions: Annotated[list[_AnyQuestion], at_most(200), Field(min_length=1)]
    safety_identifier: Annotated[str, Field(max_length=128)] | None = None
    average_orders: bool = False
    joint: Joint = False
    cache_salt: fields.CacheSalt = None

    def to_request(self, overrides: Overrides) -> DecisionRequest:
        questions.check_question_count(len(self.questions))
        return DecisionRequest(
            id=overrides.reply_id("decision-", None),
            model=self.model,
            state=self.input if isinstance(self.input, str) else "\n\n".join(map(_text_of, self.input)),
            questions=[question.translate(index) for index, question in enumerate(self.questions)],
            priority=overrides.priority_or(0),
            cache_salt=self.cache_salt,
            average_orders=self.average_orders,
        )

    def reply(self, result: DecisionResult) -> Json:
        answers = [
            {"type": question.type, "name": question.name if "name" in question.model_fields_set else None}
            | question.written(answer)
            for question, answer in zip(self.questions, result.answers, strict=True)
        ]
        return {"model": result.model, "answers": answers, "usage": result.usage.for_responses()}


def _text_of(message: _InputMessage) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
