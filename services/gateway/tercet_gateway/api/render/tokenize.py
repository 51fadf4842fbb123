"""The bodies of `POST /tokenize` and `/detokenize`."""

from pydantic import model_validator

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import ChatOptions
from tercet_gateway.api.openai.chat import ChatRequest, FunctionCall, Functions
from tercet_gateway.protocol import fields
from tercet_gateway.protocol.messages import Messages, to_conversation
from tercet_gateway.protocol.request import PromptSource
from tercet_gateway.protocol.schema import Json, RequestModel, TokenIds
from tercet_gateway.protocol.tools import ToolChoiceParam, ToolList


class TokenizeRequest(RequestModel):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # true for a prompt, and false for messages
    return_token_strs: bool = False
    mm_processor_kwargs: Json = {}
    _video_sampling = model_validator(mode="before")(staticmethod(fields.with_video_sampling))
    tools: ToolList = []
    tool_choice: ToolChoiceParam | None = None
    parallel_tool_calls: bool = True
    functions: Functions = []
    function_call: FunctionCall | None = None
    reasoning_effort: fields.Effort | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json = {}
    documents: fields.Documents = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def source(self) -> PromptSource:
        source = to_conversation(self.messages) if self.messages else self.prompt
        if source is None or (self.messages and self.prompt is not None):
            raise InvalidRequest("Give either prompt or messages.", param="prompt")
        return source

    def chat_options(self) -> ChatOptions:
        chat = ChatRequest.model_construct(**dict(self))
        return chat.chat_options(chat.offered_tools())


class DetokenizeRequest(RequestModel):
    model: str | None = None
    tokens: TokenIds
