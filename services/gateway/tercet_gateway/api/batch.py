"""`POST /v1/chat/completions/batch`: many conversations under one set of options, answered in one body."""

from typing import Annotated

from fastapi import APIRouter, Request, Response

from tercet.errors import InvalidRequest
from tercet_gateway.api import chunks
from tercet_gateway.api.chat import ChatDialect, ChatFields
from tercet_gateway.api.chat_messages import Messages
from tercet_gateway.output.choice import Delta
from tercet_gateway.schema import Json, at_most
from tercet_gateway.tools import Tools
from tercet_gateway.web.body import JsonRoute

router = APIRouter(route_class=JsonRoute)


class BatchChatRequest(ChatFields):
    messages: Annotated[list[Messages], at_most(1024)]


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
    body.stream = False
    return chunks.reply(body.translate(http, body.messages, Tools(), body.structured()), _Batch)
