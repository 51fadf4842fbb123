"""Prompts for gpt-oss. openai-harmony writes the control tokens itself, and encodes all that it is given as text."""

import datetime
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import openai_harmony as harmony
from openai_harmony import Role

from tercet.runtime.errors import InvalidRequest, quoted
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import PromptLimits
from tercet_render.formats import messages, template_variables
from tercet_render.formats.base import Chat, Encoded
from tercet_render.formats.harmony_vocabulary import load_encoding
from tercet_render.formats.messages import Message
from tercet_render.hf_tokenizer import HfTokenizer

_EFFORTS = {effort.value.lower(): effort for effort in harmony.ReasoningEffort}
_INSTRUCTING = ("system", "developer")
# The library takes quadratic time over one unbroken word, and holds the interpreter lock meanwhile.
_LONGEST_RUN = 4096
_LETTER = r"[^\s\d!-/:-@\[-`{-~\u3000-\u303f\uff00-\uff20]"
_LONG_RUN = re.compile("|".join(f"(?<!{kind}){kind}{{{_LONGEST_RUN + 1},}}" for kind in (_LETTER, r"[\W_]")))


class HarmonyFormat:
    short_call_ids = False

    def __init__(self, tokenizer: HfTokenizer, settings: RenderSettings) -> None:
        self._tokenizer, self._settings, self._encoding = tokenizer, settings, load_encoding(tokenizer)
        self.template_texts: dict[str, str] = {}
        self.tool_parser: str = settings.tool_call_parser or "openai"
        self.reasoning_parser: str = settings.reasoning_parser or "openai_gptoss"

    def encode(self, chat: Chat, limits: PromptLimits) -> Encoded:
        turns = [messages.normalize(message, parse_arguments=False) for message in chat.messages]
        template_variables.check(chat.variables | {"documents": chat.documents}, ["reasoning_effort", "chat_template"])
        turns = messages.bound(turns, messages.shown_tools(chat, self._settings), self._tokenizer, limits)
        # The library's own rule drops reasoning only up to the first answer, and only if the last turn is one.
        config = harmony.RenderConversationConfig(auto_drop_analysis=False)
        try:
            conversation = harmony.Conversation(messages=[self._system(chat), *self._convert(chat, turns)])
            if chat.add_generation_prompt and not chat.continue_final_message:
                return Encoded(self._encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, config))
            token_ids = self._encoding.render_conversation(conversation, config)
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error)[:300].split())
            raise InvalidRequest(f"Harmony refused these messages or tools: {cause}", param="messages") from error
        return Encoded(token_ids[:-1] if chat.continue_final_message else token_ids)

    def _system(self, chat: Chat) -> harmony.Message:
        variables = self._settings.default_chat_template_kwargs | chat.variables
        effort = str(chat.reasoning_effort or variables.get("reasoning_effort") or "medium")
        if effort not in _EFFORTS:
            raise InvalidRequest(
                f"reasoning_effort cannot be {quoted(effort)}; this model takes low, medium or high.",
                param="reasoning_effort",
            )
        today = datetime.date.today().isoformat()
        content = harmony.SystemContent(reasoning_effort=_EFFORTS[effort], conversation_start_date=today)
        return harmony.Message.from_role_and_content(Role.SYSTEM, content)

    def _convert(self, chat: Chat, turns: list[Message]) -> Iterator[harmony.Message]:
        instructions = ""
        if turns[0]["role"] in _INSTRUCTING:
            instructions, turns = _text(turns[0]), turns[1:]
        if (tools := messages.shown_tools(chat, self._settings)) or instructions:
            yield _developer(instructions, tools)

        continued = len(turns) - 1 if chat.continue_final_message else None
        answers = {
            index
            for index, turn in enumerate(turns)
            if turn["role"] == "assistant" and "tool_calls" not in turn and (_text(turn) or index == continued)
        }
        last_answer = max(answers, default=-1)
        names: dict[str, str] = {}
        for index, turn in enumerate(turns):
            text = _text(turn)
            if turn["role"] in _INSTRUCTING:
                yield _developer(text, [])
            elif turn["role"] == "tool":
                if not (name := names.get(str(turn.get("tool_call_id"))) or turn.get("name")):
                    raise InvalidRequest("A tool message's tool_call_id matches no earlier call.", param="messages")
                yield _message(Role.TOOL, text, "commentary", name=_function(name), recipient="assistant")
            elif turn["role"] == "assistant":
                if turn.get("reasoning") and index > last_answer:
                    yield _message(Role.ASSISTANT, turn["reasoning"], "analysis")
                if text or index in answers:
                    yield _message(Role.ASSISTANT, text, "final" if index in answers else "commentary")
                for call in turn.get("tool_calls", ()):
                    names[str(call.get("id"))] = name = call["function"]["name"]
                    arguments = messages.arguments_text(call)
                    yield _message(
                        Role.ASSISTANT, arguments, "commentary", recipient=_function(name)
                    ).with_content_type("json")
            else:
                yield _message(Role.USER, text)


def _text(turn: Message) -> str:
    return "".join(messages.texts(turn))


def _unbroken(text: str) -> str:
    """For the places where the library takes only one piece of text."""
    if _LONG_RUN.search(text):
        raise ValueError(f"instructions, tools and names cannot hold a word of over {_LONGEST_RUN} characters.")
    return text


def _function(name: str) -> str:
    return _unbroken(f"functions.{name}")


def _message(
    role: Role, text: str, channel: str | None = None, *, name: str | None = None, recipient: str | None = None
) -> harmony.Message:
    cuts = [cut for run in _LONG_RUN.finditer(text) for cut in range(*run.span(), _LONGEST_RUN)[1:]]
    return harmony.Message(
        author=harmony.Author(role=role, name=name),
        content=[harmony.TextContent(text=text[start:end]) for start, end in itertools.pairwise([0, *cuts, len(text)])],
        channel=channel,
        recipient=recipient,
    )


def _developer(instructions: str, tools: list[dict[str, Any]]) -> harmony.Message:
    content = harmony.DeveloperContent(instructions=_unbroken(instructions) or None)
    if tools:
        _unbroken(re.sub(r"\\[nrt]", " ", json.dumps(tools, ensure_ascii=False)))
        content.with_function_tools(
            [
                harmony.ToolDescription.new(
                    function["name"], function.get("description") or "", function.get("parameters")
                )
                for function in (tool["function"] for tool in tools)
            ]
        )
    return harmony.Message.from_role_and_content(Role.DEVELOPER, content)
