"""`POST /v1/chat/completions/batch`: many conversations under one set of options, answered in one body."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from tercet.model.prompts import prefix_errors_with_index
from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api import chunks
from tercet_gateway.api.chat import ChatDialect, ChatFields
from tercet_gateway.api.chat_messages import Messages
from tercet_gateway.offload import offload
from tercet_gateway.output.choice import Delta
from tercet_gateway.schema import Json, at_most
from tercet_gateway.tools import Tools
from tercet_gateway.web.body import JsonRoute

router = APIRouter(route_class=JsonRoute)


def _naming_the_conversation(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """A schema error has its place already. A broken rule does not, so the conversation that breaks it is sought."""
    try:
        return validate(given)
    except InvalidRequest:
        for index, conversation in enumerate(given):
            with prefix_errors_with_index("messages", index, len(given)):
                validate([conversation])
        raise


class BatchChatRequest(ChatFields):
    messages: Annotated[list[Messages], at_most(1024), WrapValidator(_naming_the_conversation)]


class _Batch(ChatDialect):
    reports_load = False

    def body(self, choices: list[Delta]) -> Json:
        written = [self.whole_choice(choice) | self.about_prompt(choice) for choice in choices]
        return {"choices": written, "prompt_logprobs": None, "prompt_token_ids": None}


@router.post("/v1/chat/completions/batch")
async def create_chat_completion_batch(body: BatchChatRequest, http: Request) -> Response:
    if not body.messages:
        raise InvalidRequest("messages holds no conversation.", param="messages")
    if body.n != 1:
        raise InvalidRequest("n must be 1 in a batch.", param="n")
    if body.tool_choice not in (None, "none"):
        raise InvalidRequest('tool_choice must be "none" in a batch.', param="tool_choice")
    if body.tools and body.tool_choice is None:
        field = "functions" if body.functions else "tools"
        raise InvalidRequest(f"{field} cannot be called in a batch.", param=field)
    body.stream = False
    return chunks.reply(await offload(body.translate, http, body.messages, Tools(), body.structured()), _Batch)
