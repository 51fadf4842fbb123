"""The request bodies, with the rules that need no model."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

from pydantic import (
    AfterValidator,
    Discriminator,
    Tag,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from typing_extensions import TypedDict

from tercet.model.prompts import prefix_errors
from tercet.runtime.errors import InvalidRequest, quoted
from tercet_gateway.api.chat_messages import Message, Messages
from tercet_gateway.fields import RequestFields
from tercet_gateway.schema import ANY_LENGTH, INT32, TokenIds, at_most, within

MAX_INPUTS = 2048
_RETIRED = ("normalize", "softmax", "activation")


def _check_each(items: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    """Counts the items before it reads them, and says which one breaks a rule."""
    if len(items) > MAX_INPUTS:
        message = f"{info.field_name} holds {len(items)} items; the most is {MAX_INPUTS}."
        raise InvalidRequest(message, param=info.field_name)
    try:
        return validate(items)
    except InvalidRequest:
        for index, item in enumerate(items):
            with prefix_errors(f"{info.field_name} {index}"):
                validate([item])
        raise


_FEW = WrapValidator(_check_each)


def _only_text(parts: Iterable[Mapping[str, Any]], field: str | None) -> None:
    for part in parts:
        if (kind := str(part.get("type"))) != "text":
            raise InvalidRequest(f"{field} holds a part of type {quoted(kind)}; pooling takes only text.", param=field)
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs text")


def _check_conversation(messages: list[Message], info: ValidationInfo) -> list[Message]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            _only_text(content, info.field_name)
    return messages


def _kind(value: Any) -> str:
    if not isinstance(value, list):
        return "<text>"
    first = value[0] if value else ""
    if isinstance(first, list):
        return "<conversations>" if first and isinstance(first[0], dict) else "<id lists>"
    return "<texts>" if isinstance(first, str) else "<conversation>" if isinstance(first, dict) else "<ids>"


_Conversation = Annotated[Messages, AfterValidator(_check_conversation)]
_OneChat = Annotated[_Conversation, Tag("<conversation>")]
_ManyChats = Annotated[list[_Conversation], ANY_LENGTH, _FEW, Tag("<conversations>")]
_Plain = (
    Annotated[str, Tag("<text>")]
    | Annotated[list[str], ANY_LENGTH, _FEW, Tag("<texts>")]
    | Annotated[TokenIds, Tag("<ids>")]
    | Annotated[list[TokenIds], ANY_LENGTH, _FEW, Tag("<id lists>")]
)


def _shapes(allowed: str) -> Discriminator:
    return Discriminator(_kind, custom_error_type="shape", custom_error_message=f"Input should be {allowed}")


Given = str | list[int] | list[Message]
"""One input."""


class CommonFields(RequestFields):
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, within(-1, param=True)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    padding: Literal["max_length", "do_not_pad"] = "do_not_pad"
    use_activation: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    instruction: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_retired(cls, body: Any) -> Any:
        for name in _RETIRED if isinstance(body, dict) else ():
            if body.get(name) is not None:
                raise InvalidRequest(f"{name} is retired; set use_activation instead.", param=name)
        return body

    def variables(self) -> dict[str, Any]:
        """For a template."""
        if not self.instruction or self.chat_template_kwargs.get("instruction") is not None:
            return self.chat_template_kwargs
        return self.chat_template_kwargs | {"instruction": self.instruction}

    @model_validator(mode="after")
    def _check_truncation(self) -> Self:
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens of 0 would leave no input.", param="truncate_prompt_tokens")
        return self


class InputFields(CommonFields):
    """All of a request to /classify."""

    input: Annotated[_Plain, _shapes("a string, a list of strings, a list of ids or a list of id lists")] | None = None
    messages: _Conversation | None = None
    input_type: str = ""
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_first(cls, body: Any) -> Any:
        if isinstance(body, dict) and body.get("messages") == []:
            raise InvalidRequest("messages is empty.")
        return body

    def inputs(self) -> list[Given]:
        if self.input is not None and self.messages is not None:
            raise InvalidRequest("Give either input or messages, not both.", param="input")
        if not (given := self.input or self.messages):
            raise InvalidRequest("input is missing or empty.")
        inputs = cast(list[Given], [given] if _kind(given) in ("<text>", "<ids>", "<conversation>") else given)
        if not all(inputs):
            raise InvalidRequest(f"input {list(map(bool, inputs)).index(False)} is empty.")
        return inputs


class VectorFields(InputFields):
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = "float32"
    endianness: Literal["native", "big", "little"] = "native"


class EmbeddingsBody(VectorFields):
    input: Annotated[_Plain | _OneChat | _ManyChats, Discriminator(_kind)] | None = None  # type: ignore[assignment]
    messages: Annotated[_OneChat | _ManyChats, _shapes("a conversation or a list of them")] | None = None  # type: ignore[assignment]


class PoolingBody(VectorFields):
    task: str | None = None
    data: Any = None


class _Content(TypedDict):
    content: Annotated[list[dict[str, Any]], at_most(1024)]


class _Document(TypedDict):
    """As Cohere and Jina take one. Its other members are not ranked."""

    text: str


def _passage_kind(value: Any) -> str:
    return "<text>" if not isinstance(value, dict) else "<parts>" if "content" in value else "<object>"


def _as_text(given: _Content, info: ValidationInfo) -> str:
    _only_text(given["content"], info.field_name)
    return "\n".join(part["text"] for part in given["content"])


# Each is a string once it is validated.
_Passage = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[_Content, AfterValidator(_as_text), Tag("<parts>")]
    | Annotated[_Document, AfterValidator(lambda given: given["text"]), Tag("<object>")],
    Discriminator(_passage_kind),
]
_Side = Annotated[
    Annotated[_Passage, Tag("<one>")] | Annotated[list[_Passage], ANY_LENGTH, _FEW, Tag("<many>")],
    Discriminator(lambda value: "<many>" if isinstance(value, list) else "<one>"),
]
_SIDE_NAMES = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))


class Pairs(NamedTuple):
    query_field: str
    document_field: str
    texts: list[tuple[str, str]]


class ScoringFields(CommonFields):
    max_tokens_per_query: Annotated[int, within(0, INT32[1], param=True)] = 0
    max_tokens_per_doc: Annotated[int, within(0, INT32[1], param=True)] = 0

    def variables(self) -> dict[str, Any]:
        if "chat_template" in self.chat_template_kwargs:
            message = "chat_template_kwargs cannot set chat_template; a scoring template comes from --chat-template."
            raise InvalidRequest(message, param="chat_template_kwargs")
        return super().variables()

    def _paired(self, *names: str) -> Pairs:
        sides: list[list[str]] = []
        for name in names:
            if not (side := getattr(self, name)):
                raise InvalidRequest(f"{name} is empty.")
            sides.append([side] if isinstance(side, str) else side)
        queries, documents = sides
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"{names[0]} has {len(queries)} items and {names[1]} has {len(documents)}; "
                "they must pair 1:1, 1:N or N:N."
            )
        return Pairs(names[0], names[1], list(zip(queries * (len(documents) // len(queries)), documents, strict=True)))


class ScoreBody(ScoringFields):
    queries: _Side | None = None
    documents: _Side | None = None
    items: _Side | None = None
    text_1: _Side | None = None
    text_2: _Side | None = None
    data_1: _Side | None = None
    data_2: _Side | None = None

    def pairs(self) -> Pairs:
        given = self.model_fields_set & {name for names in _SIDE_NAMES for name in names}
        for names in _SIDE_NAMES:
            if given == set(names):
                return self._paired(*names)
        raise InvalidRequest(f"Give exactly one of: {'; '.join(map(' and '.join, _SIDE_NAMES))}.")


class RerankBody(ScoringFields):
    query: _Passage
    documents: _Side
    top_n: Annotated[int, within(0, param=True)] = 0
    return_documents: bool = True
    rank_fields: Annotated[list[str], at_most(64)] = []

    def pairs(self) -> Pairs:
        if self.rank_fields not in ([], ["text"]):
            raise InvalidRequest("rank_fields is not supported; only a document's text is ranked.", param="rank_fields")
        if self.documents == []:
            return Pairs("query", "documents", [])
        return self._paired("query", "documents")
