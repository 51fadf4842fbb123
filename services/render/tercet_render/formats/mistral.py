"""Prompts for Mistral's tokenizers, which mistral-common validates and encodes straight to ids."""

import contextlib
from typing import Any

import numpy as np
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.request import ChatCompletionRequest, ReasoningEffort
from mistral_common.tokens.tokenizers.image import ImageEncoding

from tercet.model.media import IMAGE
from tercet.replies import named
from tercet.replies.overrides import with_names
from tercet.runtime.errors import InvalidRequest
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import PromptLimits
from tercet_render import messages
from tercet_render.fitting.fitter import Fitter
from tercet_render.formats.base import check_variables, clip_messages, shown_tools
from tercet_render.formats.efforts import nearest_effort
from tercet_render.formats.media_markers import check_places
from tercet_render.messages import Chat, Message
from tercet_render.tokenizers.base import Encoded
from tercet_render.tokenizers.mistral import MistralTokenizer

_REFUSALS = (MistralCommonException, ValueError, TypeError, AssertionError, RecursionError)
_IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}


class MistralFormat:
    short_call_ids = True
    end_markers: tuple[str, ...] = ()

    def __init__(self, tokenizer: MistralTokenizer, settings: RenderSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._thinks = "[THINK]" in tokenizer.special
        self.template_texts: dict[str, str] = {}
        version = int(tokenizer.mistral.instruct_tokenizer.tokenizer.version.value.removeprefix("v"))
        own = named.mistral(version, thinks=self._thinks)
        self.reply_format = with_names(own, settings.tool_call_parser, settings.reasoning_parser)
        self._image_id = tokenizer.special.get("[IMG]")
        if self._image_id is not None:  # its own would decode the file again, with a library that is not installed
            marker = ImageEncoding([self._image_id], np.empty(0))
            tokenizer.mistral.instruct_tokenizer.image_encoder = lambda _: marker
        self._efforts: list[str] = []
        for effort in ReasoningEffort:
            with contextlib.suppress(*_REFUSALS):
                self._token_ids([{"role": "user", "content": "a"}], reasoning_effort=effort)
                self._efforts.append(effort.value)
        self._fitter = Fitter(self._render_sample, self.reply_format)

    def encode(self, chat: Chat, limits: PromptLimits) -> Encoded:
        self._check(chat)
        turns = [messages.normalize(turn, short_call_ids=True, parse_arguments=False) for turn in chat.messages]
        tools = shown_tools(chat, self._settings)
        turns, tools = self._fitter.fit(chat, clip_messages(turns, tools, self._tokenizer, limits), tools)
        try:
            token_ids = self._token_ids(
                [self._convert(turn) for turn in turns],
                tools=tools or None,
                continue_final_message=chat.continue_final_message,
                reasoning_effort=nearest_effort(chat.reasoning_effort, self._efforts.__contains__),
            )
        except _REFUSALS as error:
            cause = " ".join(str(error)[:300].split())
            raise InvalidRequest(f"Mistral's format refused these messages: {cause}", param="messages") from error
        token_ids = token_ids if self._settings.trust_control_tokens else self._tokenizer.spell_out(token_ids)
        return Encoded(self._with_images(token_ids, chat))

    def _with_images(self, token_ids: list[int], chat: Chat) -> list[int]:
        if not (parts := messages.media_parts(chat.messages)):
            return token_ids
        check_places([IMAGE] * token_ids.count(self._image_id or -1), [part["type"] for part in parts])
        expansions = (self._tokenizer.encode(chat.media_texts[part["index"]]) for part in parts)
        return [own for one in token_ids for own in (next(expansions) if one == self._image_id else (one,))]

    def _check(self, chat: Chat) -> None:
        check_variables({"documents": chat.documents}, [])
        # This format starts a reply with no thinking, and a model that can think is free to.
        harmless = [{"enable_thinking": thinks} for thinks in (False, self.reply_format.HasField("reasoning"))]
        if chat.template is not None or (chat.variables and chat.variables not in harmless):
            raise InvalidRequest(
                "Mistral's tokenizers take neither chat_template nor chat_template_kwargs.", param="chat_template"
            )
        answered = chat.messages[-1]["role"] == "assistant"
        if answered != chat.continue_final_message and not (answered and chat.add_generation_prompt):
            raise InvalidRequest(
                "For this model, only an assistant's final message can be continued, and a prompt cannot end with a "
                "finished one.",
                param="continue_final_message",
            )

    def _render_sample(self, turns: list[Message], tools: list[dict[str, Any]], opens_reply: bool) -> str | None:
        continues = not opens_reply and turns[-1]["role"] == "assistant"
        try:
            converted = [self._convert(turn) for turn in turns]
            token_ids = self._token_ids(converted, tools=tools or None, continue_final_message=continues)
        except _REFUSALS:
            return None
        return "".join(self._tokenizer.pieces(token_ids))

    def _token_ids(self, turns: list[Message], **options: Any) -> list[int]:
        request = ChatCompletionRequest.from_openai(turns, **options)
        return self._tokenizer.mistral.encode_chat_completion(request).tokens  # type: ignore[no-any-return]

    def _convert(self, turn: Message) -> Message:
        parts = [_IMAGE_PART if part["type"] == IMAGE else part for part in turn["content"]]
        texts = messages.texts(turn | {"content": [part for part in parts if part is not _IMAGE_PART]})
        result: Message = {
            "role": "system" if turn["role"] == "developer" else turn["role"],
            "content": parts if len(texts) > 1 or len(texts) < len(parts) else "".join(texts),
        }
        if turn["role"] == "tool":
            result |= {key: turn.get(key) for key in ("tool_call_id", "name")}
        if turn["role"] == "assistant":
            if self._thinks and turn.get("reasoning"):
                result["reasoning"] = turn["reasoning"]
            if calls := turn.get("tool_calls"):
                result["content"] = result["content"] or None
                result["tool_calls"] = [
                    {
                        "id": call.get("id") or "null",
                        "function": {"name": call["function"]["name"], "arguments": messages.arguments_text(call)},
                    }
                    for call in calls
                ]
        return result
