"""Prompts for Mistral's tokenizers, which mistral-common validates and encodes straight to ids."""

import contextlib
from typing import Any

from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.request import ChatCompletionRequest, ReasoningEffort

from tercet.runtime.errors import InvalidRequest, quoted
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import PromptLimits
from tercet_render import messages
from tercet_render.formats.base import check_variables, clip_messages, shown_tools
from tercet_render.messages import Chat, Message
from tercet_render.tokenizers.base import Encoded
from tercet_render.tokenizers.mistral import MistralTokenizer

_REFUSALS = (MistralCommonException, ValueError, TypeError, AssertionError, RecursionError)


class MistralFormat:
    short_call_ids = True

    def __init__(self, tokenizer: MistralTokenizer, settings: RenderSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._thinks = "[THINK]" in tokenizer.special
        self.template_texts: dict[str, str] = {}
        self.tool_parser: str = settings.tool_call_parser or "mistral"
        self.reasoning_parser: str = settings.reasoning_parser or ("mistral" if self._thinks else "")
        self._efforts: list[str] = []
        for effort in ReasoningEffort:
            with contextlib.suppress(*_REFUSALS):
                self._token_ids([{"role": "user", "content": "a"}], reasoning_effort=effort)
                self._efforts.append(effort.value)

    def encode(self, chat: Chat, limits: PromptLimits) -> Encoded:
        self._check(chat)
        turns = [messages.normalize(turn, short_call_ids=True, parse_arguments=False) for turn in chat.messages]
        tools = shown_tools(chat, self._settings)
        turns = clip_messages(turns, tools, self._tokenizer, limits)
        try:
            token_ids = self._token_ids(
                [self._convert(turn) for turn in turns],
                tools=tools or None,
                continue_final_message=chat.continue_final_message,
                reasoning_effort=chat.reasoning_effort or None,
            )
        except _REFUSALS as error:
            cause = " ".join(str(error)[:300].split())
            raise InvalidRequest(f"Mistral's format refused these messages: {cause}", param="messages") from error
        return Encoded(token_ids if self._settings.trust_control_tokens else self._tokenizer.spell_out(token_ids))

    def _check(self, chat: Chat) -> None:
        check_variables({"documents": chat.documents}, [])
        # This format starts a reply with no thinking, and a model that can think is free to.
        harmless = [{"enable_thinking": thinks} for thinks in (False, bool(self.reasoning_parser))]
        if chat.template is not None or (chat.variables and chat.variables not in harmless):
            raise InvalidRequest(
                "Mistral's tokenizers take neither chat_template nor chat_template_kwargs.", param="chat_template"
            )
        if chat.reasoning_effort and chat.reasoning_effort not in self._efforts:
            known = ", ".join(self._efforts) or "no effort at all"
            raise InvalidRequest(
                f"reasoning_effort cannot be {quoted(chat.reasoning_effort)}; this model takes {known}.",
                param="reasoning_effort",
            )
        if (chat.messages[-1]["role"] == "assistant") != chat.continue_final_message:
            raise InvalidRequest(
                "For this model, continue_final_message must be set when, and only when, the final message is the "
                "assistant's.",
                param="continue_final_message",
            )

    def _token_ids(self, turns: list[Message], **options: Any) -> list[int]:
        request = ChatCompletionRequest.from_openai(turns, **options)
        return self._tokenizer.mistral.encode_chat_completion(request).tokens  # type: ignore[no-any-return]

    def _convert(self, turn: Message) -> Message:
        texts = messages.texts(turn)
        result: Message = {
            "role": "system" if turn["role"] == "developer" else turn["role"],
            "content": turn["content"] if len(texts) > 1 else "".join(texts),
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
