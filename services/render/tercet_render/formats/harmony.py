"""Prompts for gpt-oss. openai-harmony writes the control tokens itself, and encodes all that it is given as text."""

import base64
import contextlib
import datetime
import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openai_harmony as harmony
from openai_harmony import Role

from tercet.replies import named
from tercet.replies.overrides import with_names
from tercet.runtime.errors import InvalidRequest, StartupError, quoted
from tercet.runtime.resources import cache_folder
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import PromptLimits
from tercet_render import messages
from tercet_render.fitting.fitter import Fitter
from tercet_render.formats.base import check_variables, clip_messages, shown_tools
from tercet_render.formats.efforts import nearest_effort
from tercet_render.messages import INSTRUCTING, Chat, Message
from tercet_render.tokenizers.base import Encoded
from tercet_render.tokenizers.hf import HfTokenizer, byte_level_alphabet

_EFFORTS = {effort.value.lower(): effort for effort in harmony.ReasoningEffort}
# The library takes quadratic time over one unbroken word, and holds the interpreter lock meanwhile.
_LONGEST_RUN = 4096
_LETTER = r"[^\s\d!-/:-@\[-`{-~\u3000-\u303f\uff00-\uff20]"
_LONG_RUN = re.compile("|".join(f"(?<!{kind}){kind}{{{_LONGEST_RUN + 1},}}" for kind in (_LETTER, r"[\W_]")))
_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
_FILE = "o200k_base.tiktoken"
_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"  # openai-harmony takes no other file
_NUM_RANKS = 199_998


class HarmonyFormat:
    short_call_ids = False
    end_markers: tuple[str, ...] = ("<|call|>",)

    def __init__(self, tokenizer: HfTokenizer, settings: RenderSettings) -> None:
        self._tokenizer, self._settings, self._encoding = tokenizer, settings, load_encoding(tokenizer)
        self.template_texts: dict[str, str] = {}
        self.reply_format = with_names(named.HARMONY, settings.tool_call_parser, settings.reasoning_parser)
        self._fitter = Fitter(self._render_sample, self.reply_format)

    def encode(self, chat: Chat, limits: PromptLimits) -> Encoded:
        turns = [messages.normalize(message, parse_arguments=False) for message in chat.messages]
        check_variables(chat.variables | {"documents": chat.documents}, ["reasoning_effort", "chat_template"])
        tools = shown_tools(chat, self._settings)
        turns = clip_messages(turns, tools, self._tokenizer, limits)
        return Encoded(self._token_ids(chat, *self._fitter.fit(chat, turns, tools)))

    def _render_sample(self, turns: list[Message], tools: list[dict[str, Any]], opens_reply: bool) -> str | None:
        chat = Chat([], reasoning_effort="medium", add_generation_prompt=opens_reply)
        try:
            return str(self._encoding.decode(self._token_ids(chat, turns, tools)))
        except InvalidRequest:
            return None

    def _token_ids(self, chat: Chat, turns: list[Message], tools: list[dict[str, Any]]) -> list[int]:
        # The library's own rule drops reasoning only up to the first answer, and only if the last turn is one.
        config = harmony.RenderConversationConfig(auto_drop_analysis=False)
        try:
            conversation = harmony.Conversation(messages=[self._system(chat), *self._convert(chat, turns, tools)])
            if chat.add_generation_prompt and not chat.continue_final_message:
                return list(self._encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, config))
            token_ids: list[int] = self._encoding.render_conversation(conversation, config)
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error)[:300].split())
            raise InvalidRequest(f"Harmony refused these messages or tools: {cause}", param="messages") from error
        return token_ids[:-1] if chat.continue_final_message else token_ids

    def _system(self, chat: Chat) -> harmony.Message:
        variables = self._settings.default_chat_template_kwargs | chat.variables
        effort = str(chat.reasoning_effort or variables.get("reasoning_effort") or "medium")
        if (level := nearest_effort(effort, _EFFORTS.__contains__)) is None:
            raise InvalidRequest(
                f"reasoning_effort cannot be {quoted(effort)}; this model takes low, medium or high.",
                param="reasoning_effort",
            )
        today = datetime.date.today().isoformat()
        content = harmony.SystemContent(reasoning_effort=_EFFORTS[level], conversation_start_date=today)
        return harmony.Message.from_role_and_content(Role.SYSTEM, content)

    def _convert(self, chat: Chat, turns: list[Message], tools: list[dict[str, Any]]) -> Iterator[harmony.Message]:
        instructions = ""
        if turns[0]["role"] in INSTRUCTING:
            instructions, turns = _text(turns[0]), turns[1:]
        if tools or instructions:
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
            if turn["role"] in INSTRUCTING:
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


def load_encoding(tokenizer: HfTokenizer) -> harmony.HarmonyEncoding:
    """With no download, where the model's own tokenizer has the same vocabulary."""
    if os.environ.get(_VARIABLE):
        return _load(f"check that {_VARIABLE} names a folder that holds {_FILE}")
    cache = cache_folder() / "harmony"
    if _is_cached(cache / _FILE):
        return _load_from(cache)
    if (ranks := _ranks(tokenizer)) is None:
        return _load(f"on a closed network, set {_VARIABLE} to a folder that holds {_FILE}")
    with contextlib.suppress(OSError):  # containers often have no home that can be written to
        _write(cache, ranks)
        return _load_from(cache)
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        _write(Path(folder), ranks)
        return _load_from(Path(folder))
    raise StartupError(f"Cannot save Harmony's vocabulary; make {cache} writable, or set {_VARIABLE}.")


def _is_cached(path: Path) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256
    except OSError:
        return False


def _ranks(tokenizer: HfTokenizer) -> bytes | None:
    """The vocabulary in tiktoken's format, if it is Harmony's."""
    alphabet = byte_level_alphabet()
    ranks = b"".join(
        b"%s %d\n" % (base64.b64encode(bytes(alphabet.get(letter, 0) for letter in piece)), rank)
        for rank, piece in enumerate(tokenizer.pieces(range(_NUM_RANKS)))
    )
    return ranks if hashlib.sha256(ranks).hexdigest() == _SHA256 else None


def _write(folder: Path, ranks: bytes) -> None:
    """By renaming, since other replicas may be starting too."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (temporary := Path(scratch) / _FILE).write_bytes(ranks)
        temporary.replace(folder / _FILE)


def _load_from(folder: Path) -> harmony.HarmonyEncoding:
    os.environ[_VARIABLE] = str(folder)  # the library's only way of being told
    try:
        return _load(f"set {_VARIABLE} to a folder that holds {_FILE}")
    finally:
        del os.environ[_VARIABLE]


def _load(advice: str) -> harmony.HarmonyEncoding:
    try:
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    except Exception:
        raise StartupError(f"Cannot load Harmony's vocabulary; {advice}.") from None
