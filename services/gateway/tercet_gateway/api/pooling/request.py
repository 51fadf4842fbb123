"""The request bodies, with the rules that need no model."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, cast

from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag, ValidationInfo, model_validator
from typing_extensions import TypedDict

from tercet.runtime.errors import InvalidRequest, quoted
from tercet_gateway.protocol import fields, schema
from tercet_gateway.protocol.messages import Message, Messages

MAX_INPUTS = 2048


def _check_count(items: Any, info: ValidationInfo) -> Any:
    """Before the items are read."""
    if len(items) > MAX_INPUTS:
        message = f"{info.field_name} holds {len(items)} items; the most is {MAX_INPUTS}."
        raise InvalidRequest(message, param=info.field_name)
    return items


_Item = TypeVar("_Item")
_NAMED = schema.naming_items(lambda field, index, _: f"{field} {index}")
_Many = Annotated[list[_Item], schema.ANY_LENGTH, _NAMED, BeforeValidator(_check_count)]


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
    match value:
        case [dict(), *_]:
            return "<conversation>"
        case [[dict(), *_], *_]:
            return "<conversations>"
    return schema.shape_of(value)


_Conversation = Annotated[Messages, AfterValidator(_check_conversation)]
_OneChat = Annotated[_Conversation, Tag("<conversation>")]
_ManyChats = Annotated[_Many[_Conversation], Tag("<conversations>")]
_Plain = (
    Annotated[str, Tag("<text>")]
    | Annotated[_Many[str], Tag("<texts>")]
    | Annotated[schema.TokenIds, Tag("<ids>")]
    | Annotated[_Many[schema.TokenIds], Tag("<id lists>")]
)


def _refuse_no_messages(messages: Any) -> Any:
    if messages == []:
        raise InvalidRequest("messages is empty.")
    return messages


def _shapes(allowed: str) -> Discriminator:
    return Discriminator(_kind, custom_error_type="shape", custom_error_message=f"Input should be {allowed}")


PoolingInput = str | list[int] | list[Message]
_Input = Annotated[_Plain, _shapes("a string, a list of strings, a list of ids or a list of id lists")]
_Chats = Annotated[_OneChat | _ManyChats, _shapes("a conversation or a list of them")]
_FALSE_IS_NO_PADDING = BeforeValidator(lambda value: "do_not_pad" if value is False else value)
_NOT_EMPTY = BeforeValidator(_refuse_no_messages)


class PoolingParams(schema.RequestModel):
    """The options of every pooling route."""

    model: str | None = None
    priority: fields.Priority = 0
    cache_salt: fields.CacheSalt = None
    request_id: fields.RequestId = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: fields.CountOrAll = None
    truncation_side: fields.Side | None = None
    padding: Annotated[Literal["max_length", "do_not_pad"], _FALSE_IS_NO_PADDING] = "do_not_pad"
    use_activation: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    instruction: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None

    _earlier_names: ClassVar[tuple[str, ...]] = ("activation",)
    """Those that mean just what `use_activation` does on this route."""

    @model_validator(mode="before")
    @classmethod
    def _retired(cls, body: Any) -> Any:
        """Older clients send them as true, which is what nearly every model does anyway."""
        for name in ("normalize", "softmax", "activation") if isinstance(body, dict) else ():
            if (value := body.get(name)) is None:
                continue
            if not (value is True and name in cls._earlier_names and body.get("use_activation") is not False):
                raise InvalidRequest(f"{name} is retired; set use_activation instead.", param=name)
            body = body | {"use_activation": True}
        return body

    def variables(self) -> dict[str, Any]:
        """For a template."""
        if not self.instruction or self.chat_template_kwargs.get("instruction") is not None:
            return self.chat_template_kwargs
        return self.chat_template_kwargs | {"instruction": self.instruction}

    def model_post_init(self, _: Any) -> None:
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens of 0 would leave no input.", param="truncate_prompt_tokens")


class ClassifyRequest(PoolingParams):
    input: _Input | None = None
    messages: Annotated[_Conversation, _NOT_EMPTY] | None = None
    input_type: str = ""
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: str | None = None
    return_token_ids: bool = False

    def inputs(self) -> list[PoolingInput]:
        if self.input is not None and self.messages is not None:
            raise InvalidRequest("Give either input or messages, not both.", param="input")
        if not (raw := self.input or self.messages):
            raise InvalidRequest("input is missing or empty.")
        inputs = cast(list[PoolingInput], [raw] if _kind(raw) in ("<text>", "<ids>", "<conversation>") else raw)
        if not all(inputs):
            raise InvalidRequest(f"input {list(map(bool, inputs)).index(False)} is empty.")
        return inputs


class VectorRequest(ClassifyRequest):
    """Inputs as `/classify` takes them, and how the vectors are to be written."""

    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = "float32"
    endianness: Literal["native", "big", "little"] = "native"

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.return_token_ids and self.encoding_format.startswith("bytes"):
            raise InvalidRequest(
                "return_token_ids needs an encoding_format of float or base64.", param="return_token_ids"
            )


class EmbeddingRequest(VectorRequest):
    input: Annotated[_Plain | _OneChat | _ManyChats, Discriminator(_kind)] | None = None  # type: ignore[assignment]
    messages: Annotated[_Chats, _NOT_EMPTY] | None = None  # type: ignore[assignment]

    _earlier_names: ClassVar[tuple[str, ...]] = ("activation", "normalize")


class PoolingRequest(VectorRequest):
    task: str | None = None
    data: Any = None

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.return_token_ids and (self.data is not None or self.task == "plugin"):
            raise InvalidRequest("return_token_ids is not supported with a plugin.", param="return_token_ids")


class _Content(TypedDict):
    content: Annotated[list[dict[str, Any]], schema.at_most(1024)]


class _Document(TypedDict):
    """As Cohere and Jina take one. Its other members are not ranked."""

    text: str


def _passage_kind(value: Any) -> str:
    return "<text>" if not isinstance(value, dict) else "<parts>" if "content" in value else "<object>"


def _as_text(raw: _Content, info: ValidationInfo) -> str:
    _only_text(raw["content"], info.field_name)
    return "\n".join(part["text"] for part in raw["content"])


# Each is a string once it is validated.
_Passage = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[_Content, AfterValidator(_as_text), Tag("<parts>")]
    | Annotated[_Document, AfterValidator(lambda raw: raw["text"]), Tag("<object>")],
    Discriminator(_passage_kind),
]
_Side = Annotated[
    Annotated[_Passage, Tag("<one>")] | Annotated[_Many[_Passage], Tag("<many>")],
    Discriminator(lambda value: "<many>" if isinstance(value, list) else "<one>"),
]
_SIDE_NAMES = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))


class Pairs(NamedTuple):
    query_field: str
    document_field: str
    texts: list[tuple[str, str]]


_MaxTokens = Annotated[int, schema.within(0, schema.INT32[1], param=True)]


def _paired(body: PoolingParams, *names: str) -> Pairs:
    sides: list[list[str]] = []
    for name in names:
        if not (side := getattr(body, name)):
            raise InvalidRequest(f"{name} is empty.")
        sides.append([side] if isinstance(side, str) else side)
    queries, documents = sides
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest(
            f"{names[0]} has {len(queries)} items and {names[1]} has {len(documents)}; they must pair 1:1, 1:N or N:N."
        )
    return Pairs(names[0], names[1], list(zip(queries * (len(documents) // len(queries)), documents, strict=True)))


class ScoreRequest(PoolingParams):
    queries: _Side | None = None
    documents: _Side | None = None
    items: _Side | None = None
    text_1: _Side | None = None
    text_2: _Side | None = None
    data_1: _Side | None = None
    data_2: _Side | None = None
    return_token_ids: bool = False
    max_tokens_per_query: _MaxTokens = 0
    max_tokens_per_doc: _MaxTokens = 0

    def pairs(self) -> Pairs:
        raw = self.model_fields_set & {name for names in _SIDE_NAMES for name in names}
        for names in _SIDE_NAMES:
            if raw == set(names):
                return _paired(self, *names)
        raise InvalidRequest(f"Give exactly one of: {'; '.join(map(' and '.join, _SIDE_NAMES))}.")


class RerankRequest(PoolingParams):
    query: _Passage
    documents: _Side
    top_n: Annotated[int, schema.within(0, param=True)] = 0
    return_documents: bool = True
    rank_fields: Annotated[list[str], schema.at_most(64)] = []
    max_tokens_per_query: _MaxTokens = 0
    max_tokens_per_doc: _MaxTokens = 0

    def pairs(self) -> Pairs:
        if self.rank_fields not in ([], ["text"]):
            raise InvalidRequest("rank_fields is not supported; only a document's text is ranked.", param="rank_fields")
        if self.documents == []:
            return Pairs("query", "documents", [])
        return _paired(self, "query", "documents")
